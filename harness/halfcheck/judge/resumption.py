"""Judges a run that was resumed from a checkpoint: bit for bit while that can hold, and otherwise step by step."""

from halfcheck.judge.steps import Judge
from halfcheck.replay.interface import References
from halfcheck.spec.case import Case
from halfcheck.suite.recording.records import RankState, StepState

# A scale or a rate that a checkpoint has lost stays wrong, which these checks would go on reporting.
FOLLOWS = {"scale_differs": "scaler", "lrs_differs": "schedule"}


class Resumption:
    def __init__(self, case: Case, saved: int, references: References | None = None) -> None:
        """`references` are given if the resumed `case` has another number of ranks than the one that saved."""
        self._case, self._references, self._saved = case, references, saved
        self._apart = case.scenario.load in ("weights", "other_ranks")  # the run is not meant to repeat the first
        self._bitwise = case.policy.bitwise_resume and not self._apart
        self._unbroken: dict[int, tuple[list[RankState], Judge]] = {}
        self._judge: Judge | None = None
        self._parted = False
        self._without: set[str] = set()

    def note(self, step: StepState, judge: Judge) -> None:
        """Keep a step of the run that never stops, once its judge has seen it."""
        if step.number >= self._saved:
            self._unbroken[step.number] = step.records, judge.fork()

    def see(self, step: StepState) -> bool:
        """Judge the next record of the resumed run, and tell whether to go on."""
        records, unbroken = self._unbroken[step.number]
        found = [] if self._parted else unbroken.compare(step, records)
        if found and unbroken.failed:
            return False
        self._parted |= bool(found) or self._apart
        if self._bitwise and not self._parted:
            return True
        loaded = step.number == self._saved
        judge = self._judge = self._judge or self._unbroken[step.number if loaded else step.number - 1][1]
        for finding in found:
            if finding.as_if == "new_scaler":
                judge.restart_scaler(self._saved)
            elif check := FOLLOWS.get(finding.signature[0]):
                self._without.add(check)
                judge.verdict.leave_open(f"the {check} after resuming, since a known issue loses its state")
        if loaded:
            judge.load(step)
            if self._references:
                judge.move(self._case, self._references)
        else:
            judge.see(step, self._without)
        return not (judge.stopped and judge.failed)
