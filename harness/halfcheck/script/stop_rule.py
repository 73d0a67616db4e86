"""Decides, after each step, whether the script goes on, and whether its next step is provoked."""

from collections import defaultdict
from dataclasses import dataclass

from halfcheck.judge.checks.ranks import first_unequal_shard
from halfcheck.judge.repetitions import Runs
from halfcheck.record.loop import Provocation
from halfcheck.record.step import StepRecord
from halfcheck.script.evidence import loop_of
from halfcheck.script.messages import Continue

# DeepSpeed's scale can start at 2^32, and comes down by a half on each skipped step.
MOST_SKIPS = 64
MOST_IDLE_STEPS = 4  # at a learning rate of 0, as a warm-up begins
MOST_ATTEMPTS = 3  # at one provocation
# A critic may step five times for each step of its generator, but nobody is waited for without end.
LEAD = 3
# Ranks that have parted are given this many steps to be averaged again, as they are under local SGD.
LONGEST_PARTING = 32
# The last step is not provoked. It shows what the other two have left behind.
PLAN: tuple[Provocation | None, ...] = ("growth", "overflow", None)


@dataclass
class StepTally:
    """The steps of one optimizer so far."""

    taken: int = 0
    skipped: int = 0
    idle: int = 0
    has_repeated: bool = False
    attempts: int = 0
    """The number of tries at the next planned step."""
    planned: list[Provocation | None] | None = None
    """The steps that are to follow the ordinary ones. None until the optimizer is seen to have a dynamic scaler."""
    ranks_are_apart: bool = False
    ranks_have_rejoined: bool = False

    def note_ranks(self, records: list[StepRecord]) -> None:
        if self.ranks_are_apart and not first_unequal_shard([record.weights.digests_before for record in records]):
            self.ranks_have_rejoined = True
        self.ranks_are_apart = bool(first_unequal_shard([record.weights.digests for record in records]))

    @property
    def waits_for_ranks(self) -> bool:
        return self.ranks_are_apart and not self.ranks_have_rejoined and self.taken <= LONGEST_PARTING


class StopRule:
    """Lets each optimizer take the number of steps that was asked for, and then the provoked ones."""

    def __init__(self, steps: int, provoking: bool) -> None:
        self._steps = steps
        self._provoking = provoking
        self._tallies: dict[int, StepTally] = defaultdict(StepTally)
        self._scalers: set[int] = set()

    @property
    def left(self) -> int:
        """The steps that are still to come, if none is skipped."""
        if not self._tallies:
            return self._steps
        each = (max(0, self._steps - tally.taken) + len(tally.planned or []) for tally in self._tallies.values())
        return max(1, sum(each))

    def after(self, records: list[StepRecord]) -> Continue | None:
        """Return how to go on after this step, or None if the script is to be stopped."""
        first = records[0]
        tally = self._tallies[first.optimizer.number]
        self._count(tally, records)
        scaler = None if loop_of(first).by_hand else first.scale.state  # such a step is seen too late to be provoked
        if self._provoking and scaler and scaler.interval and scaler.identity not in self._scalers:
            self._scalers.add(scaler.identity)
            if tally.planned is None:
                tally.planned = list(PLAN)
        tally.note_ranks(records)
        # A stage that has no loss cannot tell under which scale to repeat its gradient.
        is_pipeline = first.mesh and first.mesh.has("pipeline")
        if self._provoking and scaler and scaler.interval and not is_pipeline:
            self._plan_repetitions(tally, records)
        if (
            loop_of(first).is_stuck
            or tally.skipped >= MOST_SKIPS
            or self._has_enough(others_are_waiting=bool(loop_of(first).usage.waiting))
        ):
            return None
        due = self._due(tally)
        return Continue(due[0] if due else None, first.mesh.overflow_target if first.mesh else None)

    def _plan_repetitions(self, tally: StepTally, records: list[StepRecord]) -> None:
        """Repeat the last ordinary step's gradient under a scale of 1 and, if it then differs, twice more."""
        runs = Runs.of(records)
        may_matter = any(loop_of(record).scale_may_matter for record in records)
        if may_matter and records[0].is_natural and tally.taken >= self._steps and not tally.has_repeated:
            tally.has_repeated = True
            tally.planned = ["repeat_unscaled", *(tally.planned or [])]
        elif runs and len(runs.scales) == 2 and runs.outcome == "open":
            tally.planned = ["repeat_unscaled", "repeat_scaled", *(tally.planned or [])]

    def _due(self, tally: StepTally) -> list[Provocation | None]:
        """Return the planned steps that are left, once the ordinary ones are through."""
        return tally.planned if tally.planned and tally.taken >= self._steps else []

    def _count(self, tally: StepTally, records: list[StepRecord]) -> None:
        first = records[0]
        if due := self._due(tally):
            tally.attempts += 1
            injected = any(record.has_injected_inf for record in records)
            injected |= any(loop_of(record).dropped_overflows for record in records)
            worked = {"overflow": injected, "nan": injected, None: True}.get(due[0], not first.update.skipped)
            if worked or tally.attempts == MOST_ATTEMPTS:
                was_absorbed = any(record.has_injected_inf for record in records) and not first.update.skipped
                due[:1] = ["nan"] if due[0] == "overflow" and was_absorbed and not loop_of(first).has_engine else []
                tally.attempts = 0
        if first.update.skipped:
            tally.skipped += 1
        elif all(rate == 0 for rate in first.schedule.rates) and tally.idle < MOST_IDLE_STEPS:
            tally.idle += 1
        else:
            tally.taken += 1

    def _has_enough(self, others_are_waiting: bool) -> bool:
        taken = [tally.taken for tally in self._tallies.values()]
        if max(taken) > MOST_SKIPS + self._steps * LEAD:
            return True
        if any(self._due(tally) or tally.waits_for_ranks for tally in self._tallies.values()):
            return False
        return (min(taken) >= self._steps and not others_are_waiting) or max(taken) >= LEAD * (self._steps + 1)
