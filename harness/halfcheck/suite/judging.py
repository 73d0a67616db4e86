"""Shows the judge the states of one case as they arrive."""

import copy
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from halfcheck.errors import NoReference
from halfcheck.judge import drift
from halfcheck.judge.checks import scaler
from halfcheck.judge.judge import Judge
from halfcheck.judge.verdict import Finding
from halfcheck.record.kernels import BackwardTrial
from halfcheck.spec.case import Case
from halfcheck.suite import notes
from halfcheck.suite.reading import copies, working
from halfcheck.suite.reading.reader import StateReader
from halfcheck.suite.recording.records import Incomplete, RankState, StepState
from halfcheck.suite.references import TapedReferences
from halfcheck.words import duration


class CaseJudging:
    """A judge, and the reader that makes its evidence from a case's states."""

    def __init__(
        self,
        case: Case,
        references: TapedReferences,
        judge: Judge,
        progress: Callable[[str], None],
        backward_trials: Sequence[BackwardTrial] = (),
    ) -> None:
        self._backward_trials = backward_trials
        self.judge = judge
        self.reader = StateReader(case, references, references.describe())
        self._progress = progress
        self._first_step: tuple[int, float] | None = None  # the number of the first that was judged, and when

    def see(self, state: StepState, without: Collection[str] = ()) -> None:
        """Judge the next state, without the checks of these columns."""
        judge, free_after = self.judge, self.reader.case.scenario.free_after
        if copies.set_aside(state.records):
            judge.verdict.leave_open(copies.NOT_TESTED)
        if judge.stopped:
            if not judge.failed:
                judge.verdict.leave_behind_known_issue(
                    "the steps after a known issue had spoilt the state, but for crashes and hangs"
                )
            return
        try:
            if free_after is not None and state.number > free_after:
                judge.see(self.reader.read_free_step(state))
            elif untied := self.reader.read_untied(state):
                judge.see(untied)
            elif self.reader.before is None:
                self._see_start(state)
            else:
                self._see_step(state, without)
        except Incomplete as error:
            self._add_incomplete(state, error)
            judge.stopped = True
        if not judge.stopped:
            self.reader = self.reader.going_on_from(state)

    def compare(self, resumed: StepState, unbroken: list[RankState]) -> list[Finding]:
        """Hold a state of a resumed run against the last one that was seen here, from the run that never stopped."""
        copies.set_aside(resumed.records)
        try:
            return self.judge.see_resumed(self.reader.read_resumed(resumed), self.reader.records(unbroken))
        except Incomplete as error:
            return [self._add_incomplete(resumed, error)]

    def resume(self, after: int) -> None:
        """Judge the later steps as those of the resumed run, which may have another number of ranks."""
        reader = self.reader
        self.reader = replace(reader, case=reader.case.resumed, references=reader.references.resumed(after))

    def load(self, state: StepState) -> None:
        """Go on from the state that a checkpoint gave."""
        self.judge.note_loaded_scale(state.first.scale)
        self.reader = self.reader.going_on_from(state)

    def fork(self) -> "CaseJudging":
        """Return a judging that goes on from here on another run, and adds to the same findings."""
        other = copy.copy(self)
        other.judge = self.judge.fork()
        return other

    def expected_error(self) -> str | None:
        """Return part of the message that the framework has declared it will raise on the next step, if any."""
        history, reader = self.judge.history, self.reader
        if not history or reader.before is None or reader.before.number == reader.case.scenario.steps:
            return None
        if (error := scaler.floor_error(history[-1].expected, history)) is None:
            return None
        next_step = reader.references.at(working.inputs(reader.case, reader.model, reader.before.number + 1))
        return None if next_step.run().finite else error

    def conclude(self) -> None:
        """Complete the verdict of a run that came to its end."""
        verdict, history = self.judge.verdict, self.judge.history
        curves = history[-1].expected.loss_curves if history else None
        if curves and verdict.findings:
            verdict.leave_open("drift, since single steps were already wrong")
        elif curves:
            measured = drift.measure(curves, [past.records for past in history[1:]])
            for point, loss in zip(verdict.points, measured.fp32, strict=True):
                point.fp32_loss = float(loss)
            verdict.notes.append(
                f"{measured}; the fp32 loss fell from {measured.fp32[0]:.3g} to {measured.fp32[-1]:.3g}"
            )
        self.judge.conclude()

    def _see_start(self, state: StepState) -> None:
        findings = self.judge.see(self.reader.read_start(state))
        if any(each.as_if == "dummy_step" for each in findings):
            self.reader = self.reader.after_a_dummy_step()

    def _see_step(self, state: StepState, without: Collection[str]) -> None:
        self._announce(state.number)
        judge = self.judge
        try:
            step = self.reader.read_step(state, applied_before=sum(not past.overflowed for past in judge.history[1:]))
        except NoReference as error:  # a wrong dtype may be the very reason, so the checks before the replay still run
            judge.see(self.reader.read_without_reference(state, error), without)
            raise
        if state.number == 1:
            step.evidence.records[0].backward_trials = list(self._backward_trials)
        judge.see(step.evidence, without)
        if judge.verdict.points[-1].loss is not None:  # or else a fatal finding has cut the step short
            notes.add(judge.verdict, self.reader, step, judge.measurements.sensitivity.judged)
            self.reader = self.reader.after_judging(step, judge.history[-1].overflowed)

    def _add_incomplete(self, state: StepState, error: Incomplete) -> Finding:
        finding = Finding("run", ("incomplete_record",), state.number, str(error))
        self.judge.verdict.findings.append(finding)
        return finding

    def _announce(self, number: int) -> None:
        self._first_step = self._first_step or (number, time.monotonic())
        first, start = self._first_step
        steps = self.reader.case.scenario.steps
        text = f"judging step {number} of {steps}"
        if number > first:
            each = (time.monotonic() - start) / (number - first)
            text += f", about {duration(each * (steps - number + 1))} left"
        self._progress(text)
