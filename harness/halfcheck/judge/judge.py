"""Judges steps as they come, each from the stack's own previous state."""

import copy
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from halfcheck.judge import checks
from halfcheck.judge.checks.check import Check, Stage
from halfcheck.judge.evidence import Evidence
from halfcheck.judge.facts import Facts, PastStep
from halfcheck.judge.gradient import across_ranks
from halfcheck.judge.gradient.diagnosis import UNEXPLAINED
from halfcheck.judge.gradient.products import StepNoise
from halfcheck.judge.measurements import Measurements
from halfcheck.judge.verdict import Finding, Point, Verdict
from halfcheck.record.step import StepRecord
from halfcheck.tensors.store import TensorStore
from halfcheck.words import either

# After these findings there is no one true gradient, so judging ends even if they are known issues.
DEAD_ENDS = {"untied", "masters_differ", "scale_differs", "skipped_differs", "always_skipped"}
# Proving one of these takes every noise sample, so a run that has already failed proves no more of them.
COSTLY = (UNEXPLAINED, "no_gradient", "miscompiled", *across_ranks.SIGNATURES)


class Judge:
    """Runs the table of checks on each step that it is shown, and keeps the verdict."""

    def __init__(
        self,
        verdict: Verdict,
        progress: Callable[[str], None] = lambda _: None,
        is_known: Callable[[Finding], bool] = lambda _: False,
    ) -> None:
        """A finding for which `is_known` holds will not fail the run, so judging has to go on behind it."""
        self.verdict = verdict
        self.history: tuple[PastStep, ...] = ()
        self.stopped = False
        """Later steps are no longer judged: the run has failed for good, or nothing sound is left to go on from."""
        self.measurements = Measurements(verdict)
        self._progress = progress
        self._is_known = is_known
        self._last_applied: dict[int, TensorStore] = {}
        self._last_noise: dict[int, StepNoise] = {}
        self._doubts: list[str] = []
        self._doubted: set[str] = set()  # to show again that these differ would take every noise sample
        self._lacking: dict[str, None] = {}  # the subjects of the checks that lacked a part, in order

    @property
    def failed(self) -> bool:
        return not all(map(self._is_known, self.verdict.findings))

    def see(self, evidence: Evidence, without: Collection[str] = ()) -> list[Finding]:
        """Judge the next step without the checks of these columns, and return its findings.

        Raise `NoReference` if the step cannot be judged.
        """
        facts = self._facts(evidence)
        past = PastStep([record.without_tensors() for record in evidence.records], evidence.expected)
        self.history += (past,)
        try:
            if facts.number == 0:
                self.stopped = not self._run("start", facts, without)
            elif evidence.fp32 is None:  # of a free run, only the loss is recorded
                self.measurements.add_loss(facts)
            else:
                self._see_step(facts, without)
        finally:
            facts.close()
        return facts.findings

    def see_resumed(self, evidence: Evidence, unbroken: list[StepRecord]) -> list[Finding]:
        """Hold a step of a resumed run against the same step of the run that never stopped, and return the findings."""
        facts = replace(self._facts(evidence), unbroken=unbroken)
        self._run("resume", facts)
        return facts.findings

    def conclude(self) -> None:
        """Run the checks of the whole run, once for each optimizer, and complete the verdict."""
        last_steps = {past.first.optimizer.number: past for past in self.history}
        for past in last_steps.values():
            self._run("end", self._facts(Evidence(past.records, past.expected)))
        self.measurements.conclude(self.history)
        if self._lacking:
            self.verdict.leave_open(f"whether {either(self._lacking)}: that is not recorded or declared")
        if self.measurements.saw_gradient or self.failed:
            return
        if self.verdict.findings:
            self.verdict.leave_behind_known_issue("any gradient, since a known issue left none to judge")
        else:
            message = "; ".join([f"no gradient could be judged: {self._why_no_gradient()}", *self.verdict.notes[:1]])
            self.verdict.findings.append(Finding("run", ("nothing_judged",), None, message))

    def note_loaded_scale(self, scale: float | None) -> None:
        """Take it that the last step ended with this loss scale, which a checkpoint has given."""
        last = self.history[-1]
        records = [replace(record, scale=replace(record.scale, after=scale)) for record in last.records]
        self.history = (*self.history[:-1], replace(last, records=records))

    def note_scaler_restart(self, number: int) -> None:
        """Take it that the scaler started anew after the step of this number."""
        self.history = tuple(replace(past, scaler_restarted=past.first.number == number) for past in self.history)

    def fork(self) -> "Judge":
        """Return a judge that goes on from here on another run, and adds to the same findings."""
        other = copy.copy(self)
        other.verdict = Verdict(self.verdict.ran, self.verdict.findings, not_tested=self.verdict.not_tested)
        other.measurements = Measurements(other.verdict)
        return other

    def _facts(self, evidence: Evidence) -> Facts:
        return Facts(
            evidence,
            self.history,
            earlier_findings=list(self.verdict.findings),
            warnings=self.verdict.warnings,
            earlier_noise=self._last_noise.get(evidence.records[0].optimizer.number),
            last_applied=self._last_applied.get(evidence.records[0].optimizer.number, TensorStore()),
            progress=self._progress,
            doubted=set(self._doubted),
        )

    def _see_step(self, facts: Facts, without: Collection[str]) -> None:
        if not self._run("step", facts, without):
            self.verdict.points.append(Point(len(self.verdict.points) + 1, None, skipped=facts.skipped))
            self.stopped = True
            return
        self.history = (*self.history[:-1], replace(self.history[-1], overflowed=facts.overflowed))
        self.measurements.add_step(facts)
        for gap in facts.gaps:
            self.verdict.leave_open(gap)
        self._doubts += facts.gaps
        self._doubted |= facts.doubted
        if facts.has_gradient and not facts.gradient.diagnosis.findings:
            self._last_noise[facts.first.optimizer.number] = facts.gradient.diagnosis.comparison.noise
        if facts.has_gradient and facts.first.loop and facts.first.loop.has_engine:
            self._last_applied[facts.first.optimizer.number] = facts.gradient.applied
        self.stopped = bool(facts.first_non_finite) or (facts.found(*COSTLY) and self.failed)

    def _run(self, stage: Stage, facts: Facts, without: Collection[str] = ()) -> bool:
        """Run the checks of a stage that apply, and tell whether judging can go on."""
        for check in checks.TABLE:
            if stage not in check.at or check.column in without or not check.when(facts):
                continue
            if not check.has_its_parts(facts):
                self._lacking[check.subject] = None
                continue
            found = self._first_of_each_kind(check, check.run(facts))
            if check.warns:
                self.verdict.warnings += found
                continue
            self.verdict.findings += found
            facts.findings += found
            if found or check.shown(facts):
                self.verdict.ran.add(check.column)
            if check.fatal and any(not self._is_known(each) or DEAD_ENDS & set(each.signature) for each in found):
                return False
        return True

    def _first_of_each_kind(self, check: Check, findings: Iterable[Finding]) -> list[Finding]:
        """Return the first finding of each kind. A known one never stands for one that is not."""
        firsts: dict[tuple[object, ...], Finding] = {}
        for finding in findings:
            assert set(finding.signature) <= set(check.signatures), f"the table lacks {finding.signature} for {check}"
            finding = replace(finding, check=check.column)
            firsts.setdefault((finding.signature, finding.as_if, self._is_known(finding)), finding)
        return list(firsts.values())

    def _why_no_gradient(self) -> str:
        steps = [past for past in self.history if past.first.number]
        if self._doubts:
            return self._doubts[0]
        if all(past.overflowed for past in steps):
            return "every step was skipped"
        if any(record.gradients and record.gradients.unseen for past in steps for record in past.records):
            return "the optimizer does not get it from a backward pass"
        return "each is zero, or lost in the noise of rounding"
