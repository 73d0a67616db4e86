"""Judges a run that was resumed from a checkpoint: bit for bit while that can hold, and otherwise step by step."""

from halfcheck.spec.case import Case
from halfcheck.suite.catalog import workloads
from halfcheck.suite.judging import CaseJudging
from halfcheck.suite.recording.records import RankState, StepState

# A scale or a rate that a checkpoint has lost stays wrong, which the checks of these columns would go on reporting.
FOLLOWS = {"scale_differs": "scaler", "lrs_differs": "schedule"}


class Resumption:
    """Keeps the steps of the run that never stops, and holds those of the resumed run against them."""

    def __init__(self, case: Case, saved: int) -> None:
        self._case = case
        self._saved = saved
        self._apart = case.scenario.load in ("weights", "other_ranks")  # the run is not meant to repeat the first
        self._bitwise = case.policy.bitwise_resume and not self._apart
        self._unbroken: dict[int, tuple[list[RankState], CaseJudging]] = {}
        self._judging: CaseJudging | None = None
        self._parted = False
        self._without: set[str] = set()

    def note(self, state: StepState, judging: CaseJudging) -> None:
        """Keep a step of the run that never stops, once it has been judged."""
        if state.number >= self._saved:
            self._unbroken[state.number] = state.records, judging.fork()

    def see(self, state: StepState) -> bool:
        """Judge the next state of the resumed run, and tell whether to go on."""
        ranks, unbroken = self._unbroken[state.number]
        if unbroken.judge.stopped and not self._parted:
            unbroken.judge.verdict.leave_behind_known_issue(
                "the resumed run where a known issue had spoilt the first, but for crashes and hangs"
            )
            return True
        found = [] if self._parted else unbroken.compare(state, ranks)
        if found and unbroken.judge.failed:
            return False
        if not workloads.is_built_in(self._case.scenario):
            # A user's model or optimizer may draw random numbers or count, which no checkpoint restores.
            unbroken.judge.verdict.leave_open("the workload's steps after a resume: only the loaded state is compared")
            return False
        self._parted |= bool(found) or self._apart
        if self._bitwise and not self._parted:
            return True
        just_loaded = state.number == self._saved
        if self._judging is None:
            last_alike = state.number if just_loaded else state.number - 1
            _, self._judging = self._unbroken[last_alike]
            self._judging.resume(after=last_alike)
        judge = self._judging.judge
        for finding in found:
            if finding.as_if == "new_scaler":
                judge.note_scaler_restart(self._saved)
            elif column := FOLLOWS.get(finding.signature[0]):
                self._without.add(column)
                judge.verdict.leave_behind_known_issue(
                    f"the {column} after resuming, since a known issue loses its state"
                )
        if just_loaded:
            self._judging.load(state)
        else:
            self._judging.see(state, self._without)
        return not (judge.stopped and judge.failed)
