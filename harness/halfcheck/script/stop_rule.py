"""Decides, after each step, whether the script goes on, and whether its next step is provoked."""

from collections import Counter, defaultdict

from halfcheck.record.step import Provocation, StepRecord
from halfcheck.script.messages import Continue

# DeepSpeed's scale can start at 2^32, and comes down by a half on each skipped step.
MOST_SKIPS = 64
MOST_IDLE_STEPS = 4  # at a learning rate of 0, as a warm-up begins
MOST_ATTEMPTS = 3  # at one provocation
# A critic may step five times for each step of its generator, but nobody is waited for without end.
LEAD = 3


class StopRule:
    def __init__(self, steps: int, provoking: bool) -> None:
        self._steps, self._provoking = steps, provoking
        self._counts: dict[int, Counter[str]] = defaultdict(Counter)
        self._due: dict[int, list[Provocation | None]] = {}
        self._scalers: set[int] = set()

    @property
    def left(self) -> int:
        """The steps that are still to come, if none is skipped."""
        own = (max(0, self._steps - each["taken"]) + len(self._due[number]) for number, each in self._counts.items())
        return max(1, sum(own)) if self._counts else self._steps

    def after(self, records: list[StepRecord]) -> Continue | None:
        """Return how to go on after this step, or None if the script is to be stopped."""
        first = records[0]
        counts, due = self._counts[first.optimizer], self._due.setdefault(first.optimizer, [])
        idle = all(group.lr == 0 for group in first.groups) and counts["idle"] < MOST_IDLE_STEPS
        if due and counts["taken"] >= self._steps:
            has_injected_inf = any(each.has_injected_inf for record in records for each in record.passes)
            counts["attempts"] += 1
            worked = {"growth": not first.skipped, "overflow": has_injected_inf, None: True}[due[0]]
            if worked or counts["attempts"] == MOST_ATTEMPTS:
                del due[0], counts["attempts"]
        counts["skipped" if first.skipped else "idle" if idle else "taken"] += 1
        scaler = first.scaler
        if self._provoking and scaler and scaler.interval and scaler.identity not in self._scalers:
            # The step after them shows what they have left behind.
            due += [] if counts["planned"] else ["growth", "overflow", None]
            counts["planned"] = 1
            self._scalers.add(scaler.identity)
        taken = [each["taken"] for each in self._counts.values()]
        everyone = min(taken) >= self._steps and not first.weights.waiting
        enough = everyone or max(taken) >= LEAD * (self._steps + 1)
        pending = any(self._due[number] for number, each in self._counts.items() if each["taken"] >= self._steps)
        if counts["skipped"] >= MOST_SKIPS or (enough and not pending) or max(taken) > MOST_SKIPS + self._steps * LEAD:
            return None
        return Continue(due[0] if due and counts["taken"] >= self._steps else None)
