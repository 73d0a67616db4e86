"""The schedule check: learning rates follow the scenario, and skipped steps count as declared."""

import math

from halfcheck.case import Case
from halfcheck.judge.verdict import Finding
from halfcheck.precision import DTYPES, roundoff


class ScheduleCheck:
    def __init__(self, case: Case, base_lrs: list[float]) -> None:
        self._case = case
        self._base = base_lrs
        self._position = 0

    def start(self, step: int, observed: list[float]) -> list[Finding]:
        return self._expect(step, observed, "wrong_lr")

    def step(self, step: int, skipped: bool, observed: list[float]) -> list[Finding]:
        policy = self._case.policy
        stride = self._case.ranks if policy.scheduler_per_rank else 1
        holds = skipped and policy.scheduler_on_skip == "holds"
        self._position += 0 if holds else stride
        other = self._position + (stride if holds else -stride)
        if self._fits(self._position, observed) or not self._fits(other, observed):
            return self._expect(step, observed, "wrong_lr")
        findings = self._expect(step, observed, "advanced_on_skip" if holds else "not_advanced")
        self._position = other
        return findings

    def _wanted(self, position: int) -> list[float]:
        return [lr * self._case.scenario.lr_factor(position) for lr in self._base]

    def _fits(self, position: int, observed: list[float]) -> bool:
        # An optimizer may keep its learning rate in an fp32 tensor.
        pairs = zip(observed, self._wanted(position), strict=True)
        return all(math.isclose(got, wanted, rel_tol=roundoff(DTYPES["fp32"])) for got, wanted in pairs)

    def _expect(self, step: int, observed: list[float], name: str) -> list[Finding]:
        if self._fits(self._position, observed):
            return []
        message = f"the learning rates are {observed}, expected {self._wanted(self._position)}"
        why = ": the scheduler advanced on a skipped step" if name == "advanced_on_skip" else ""
        return [Finding("schedule", (name,), step, message + why)]
