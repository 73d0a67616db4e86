"""Judges a trace one step at a time, each from the strategy's own previous state."""

import copy
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from halfcheck.judge import checks, working
from halfcheck.judge.checks import Check, scaler
from halfcheck.judge.facts import Facts, Past
from halfcheck.judge.gradient.diagnosis import UNEXPLAINED
from halfcheck.judge.measurements import Measurements
from halfcheck.judge.verdict import SIGNATURES, Finding, Point, Verdict
from halfcheck.replay.interface import References
from halfcheck.spec.case import Case
from halfcheck.spec.precision import HALF
from halfcheck.spec.state_kinds import MASTER
from halfcheck.suite.recording.records import BUFFER, Incomplete, RankState, StepState
from halfcheck.tensors.store import TensorStore
from halfcheck.words import duration

PARTED = {"untied", "masters_differ", "scale_differs"}  # after these there is no one true gradient


class Judge:
    def __init__(
        self,
        case: Case,
        references: References,
        verdict: Verdict,
        progress: Callable[[str], None],
        is_known: Callable[[Finding], bool],
    ) -> None:
        """A finding for which `is_known` holds will not fail the case, so judging has to go on behind it."""
        self.verdict = verdict
        self.stopped = False
        """Later steps are no longer judged: the case has failed for good, or nothing sound is left to go on from."""
        self._case, self._references, self._progress, self._is_known = case, references, progress, is_known
        self._model = references.describe()
        self._measurements = Measurements(self.verdict)
        self._history: tuple[Past, ...] = ()
        self._before: StepState | None = None
        self._first_step: tuple[int, float] | None = None  # the number of the first that was judged, and when

    @property
    def failed(self) -> bool:
        return not all(map(self._is_known, self.verdict.findings))

    def fork(self) -> "Judge":
        """Return a judge that goes on from here on another trace, and adds to the same findings."""
        other = copy.copy(self)
        other.verdict = Verdict(self.verdict.ran, self.verdict.findings, not_tested=self.verdict.not_tested)
        other._measurements = Measurements(other.verdict)
        return other

    def see(self, step: StepState, without: Collection[str] = ()) -> None:
        """Judge the next record of the trace, without the checks of these names."""
        if self.stopped:
            if not self.failed:
                self.verdict.leave_open("the steps after a known issue had spoilt the state, but for crashes and hangs")
            return
        free_after, facts, skipped, biases = self._case.scenario.free_after, self._facts(step), False, {}
        if free_after is not None and step.number > free_after:
            self._free_step(facts)
        elif self._before is None:
            self.stopped = not self._run(checks.START, facts)
            moved = any(each.as_if == "dummy_step" for each in facts.findings)
            self._model = replace(self._model, unmoved=self._model.weights if moved else TensorStore())
        else:
            skipped = self._step(facts, [check for check in checks.STEP if check.name not in without])
            biases = {} if self.stopped else facts.biases
        self._history += (Past(skipped, step.first.scale, step.first.lrs, step.loss, biases),)
        facts.close()
        self._go_on_from(step)

    def compare(self, resumed: StepState, unbroken: list[RankState]) -> list[Finding]:
        """Hold a record of a resumed run against the last one that this judge saw, from the run that never stopped."""
        facts = replace(self._facts(resumed), unbroken=unbroken)
        self._run(checks.RESUMED, facts)
        return facts.findings

    def load(self, step: StepState) -> None:
        """Put the state that a checkpoint gave in the place of the last one."""
        self._history = (*self._history[:-1], replace(self._history[-1], scale=step.first.scale))
        self._go_on_from(step)

    def move(self, case: Case, references: References) -> None:
        """Go on with another number of ranks."""
        self._case, self._references = case, references

    def restart_scaler(self, number: int) -> None:
        """Take it that the scaler started anew after this step."""
        self._history = tuple(replace(past, new_scaler=at == number) for at, past in enumerate(self._history))

    def expected_error(self) -> str | None:
        """Return part of the message that the framework has declared it will raise on the next step, if any."""
        error, last = scaler.floor_error(self._case, self._history), self._before
        if error is None or last is None or last.number == self._case.scenario.steps:
            return None
        reference = self._references.at(working.inputs(self._case, self._model, last.number + 1))
        return None if reference.run().finite else error

    def conclude(self) -> None:
        """Complete the verdict of a trace that ran to its end."""
        verdict = self.verdict
        self._measurements.conclude()
        if any(self._measurements.judged.values()) or self.failed:
            return
        if verdict.findings:
            verdict.leave_open("any gradient, since a known issue left none to judge")
            return
        applied = any(not past.skipped for past in self._history[1:])
        why = "every budget was as large as its gradient" if applied else "every step was skipped"
        message = "; ".join([f"no gradient could be judged: {why}", *verdict.notes[:1]])
        verdict.findings.append(Finding("run", ("nothing_judged",), None, message))

    def _facts(self, step: StepState) -> Facts:
        return Facts(
            self._case, self._model, self._references, self._history, self._before or step, step, self._progress
        )

    def _go_on_from(self, step: StepState) -> None:
        self._before = step
        if not self.stopped:
            weights = self._model.weights | step.tensors[MASTER]
            buffers = {**self._model.buffers, **step.tensors[BUFFER]}
            self._model = replace(self._model, weights=weights, buffers=buffers)

    def _step(self, facts: Facts, table: Iterable[Check]) -> bool:
        """Judge one optimizer step, and tell whether it counts as skipped."""
        self._announce(facts.number)
        if not self._run(table, facts):
            self.stopped = True
            return False
        self._measurements.add_step(facts)
        handed = facts.inputs.buffers
        narrowed = {name for name in facts.true.half_buffers if name in handed and handed[name].dtype not in HALF}
        own = {name: value for name, value in self._model.own_buffers.items() if name not in narrowed}
        self._model = replace(
            self._model, own_buffers=own, unmoved=self._model.unmoved if facts.skipped else TensorStore()
        )
        # Proving one unexplained gradient wrong takes every noise sample, so a case that has failed proves no more.
        unexplained = any(each.signature == (UNEXPLAINED,) for each in facts.findings)
        self.stopped = bool(facts.spoiled) or (unexplained and self.failed)
        return facts.skipped

    def _announce(self, number: int) -> None:
        first, start = self._first_step = self._first_step or (number, time.monotonic())
        steps, each = self._case.scenario.steps, (time.monotonic() - start) / max(number - first, 1)
        left = f", about {duration(each * (steps - number + 1))} left" * (number > first)
        self._progress(f"judging step {number} of {steps}{left}")

    def _free_step(self, facts: Facts) -> None:
        self.verdict.points.append(Point(facts.number, facts.after.loss))
        if facts.number < self._case.scenario.steps:
            return
        if self.verdict.findings:
            self.verdict.leave_open("drift, since single steps were already wrong")
        else:
            self._run(checks.END_OF_FREE_RUN, facts)
            self._measurements.add_drift(facts)

    def _run(self, table: Iterable[Check], facts: Facts) -> bool:
        """Run the checks that apply, and tell whether the case can go on."""
        try:
            for check in table:
                if check.applies(facts):
                    found = self._keep(facts, check.run(facts))
                    if found or check.shown(facts):
                        self.verdict.ran.add(check.name)
                    if check.fatal and any(not self._is_known(x) or PARTED & set(x.signature) for x in found):
                        return False
        except Incomplete as error:
            self._keep(facts, [Finding("run", ("incomplete_record",), facts.number, str(error))])
            return False
        return True

    def _keep(self, facts: Facts, findings: Iterable[Finding]) -> list[Finding]:
        """Keep and return the first finding of each kind. A known one never stands for one that is not."""
        firsts: dict[tuple[object, ...], Finding] = {}
        for finding in findings:
            assert set(finding.signature) <= set(SIGNATURES[finding.check]), f"add {finding.signature} to SIGNATURES"
            firsts.setdefault((finding.signature, finding.as_if, self._is_known(finding)), finding)
        facts.findings += firsts.values()
        self.verdict.findings += firsts.values()
        return list(firsts.values())
