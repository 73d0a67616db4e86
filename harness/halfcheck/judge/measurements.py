"""The figures and notes of a verdict: all that it says besides its findings."""

import math
import statistics

from halfcheck.judge import checks
from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Point, Verdict


class Measurements:
    def __init__(self, verdict: Verdict) -> None:
        self._verdict = verdict
        self._sensitivities: list[float] = []
        self.judged: dict[str, bool] = {}
        """For each parameter, whether some step's budget was smaller than its gradient."""

    def add_step(self, facts: Facts) -> None:
        point = Point(facts.number, facts.after.loss, facts.true.loss, facts.before.first.scale, facts.skipped)
        self._verdict.points.append(point)
        if facts.skipped and not facts.spoiled:
            self._verdict.notes.append(_overflow(facts))
        if not checks.has_gradient(facts):
            return
        fit = facts.diagnosis.settled
        point.budget_used = fit.used
        if not facts.diagnosis.findings and math.isfinite(fit.sensitivity):
            self._sensitivities.append(fit.sensitivity)
        for name, budget, size in zip(facts.updates, fit.budgets, fit.sizes, strict=True):
            self.judged[name] = self.judged.get(name, False) or bool(budget < size) or name not in facts.true.gradients
        if not facts.applied_before and facts.case.precision == "fp16" and not facts.model.built_in:
            self._verdict.layers = facts.reference.layers(facts.scale)

    def add_drift(self, facts: Facts) -> None:
        fp32 = facts.drift.fp32
        for point, loss in zip(self._verdict.points, fp32, strict=True):
            point.fp32_loss = float(loss)
        self._verdict.notes.append(f"{facts.drift}; the fp32 loss fell from {fp32[0]:.3g} to {fp32[-1]:.3g}")

    def conclude(self) -> None:
        self._verdict.not_judged = [name for name, judged in self.judged.items() if not judged]
        self._verdict.sensitivity = statistics.median_low(self._sensitivities) if self._sensitivities else None


def _overflow(facts: Facts) -> str:
    for rank, record in enumerate(facts.after.records):
        if where := record.observed.first_non_finite:
            return f"step {facts.number} overflowed, first in {where} on rank {rank}"
    sizes = {name: value.abs().max().nan_to_num(math.inf).item() for name, value in facts.true.gradients.items()}
    name = max(sizes, key=sizes.__getitem__)
    return (
        f"step {facts.number} overflowed, though every module's output and its gradient were finite; "
        f"the largest weight gradient is that of {name}, {sizes[name] * facts.scale:.3g} with the scale"
    )
