"""Chooses the step of each optimizer on which the cost of rounding is measured, and collects the profile."""

from collections import Counter, defaultdict
from dataclasses import replace

import torch

from halfcheck.judge.cost.distances import Sketches, Yardstick
from halfcheck.judge.cost.places import CostUnknown, PlaceCosts
from halfcheck.judge.evidence import Evidence
from halfcheck.judge.facts import Facts
from halfcheck.record.rounding import Plan
from halfcheck.report.profile import GradientProfile, Ranges
from halfcheck.script.evidence import RankReplays, loop_of
from halfcheck.script.options import ScriptOptions
from halfcheck.script.profile import gradient, ranges
from halfcheck.script.profile.proportion import StepErrors
from halfcheck.script.profile.replays import PlacedRankReplays
from halfcheck.spec.precision import DTYPES, coarsest

# A weight that starts at zero cuts others off from the gradient, so the first steps may be passed over.
LATEST_STEP = 3


class Profiler:
    """For `run`, it only hands the judge the means to assess one step. For `profile`, it measures all else too."""

    def __init__(self, options: ScriptOptions) -> None:
        self.gradients: dict[int, GradientProfile] = {}
        """By the number of the optimizer."""
        self.errors: dict[int, list[StepErrors]] = defaultdict(list)
        self.overflow: Ranges | None = None
        """The ranges of a step whose forward pass overflows fp16, and so has no gradient to profile."""
        self.gaps: list[str] = []
        self._options = options
        self._natural_steps: Counter[int] = Counter()
        self._assessed: set[int] = set()
        self._is_waiting = True
        self._scale: float | None = None

    @property
    def needs_sites(self) -> bool:
        return self._is_waiting or self._options.profile

    def before_judging(self, evidence: Evidence) -> Evidence:
        """Return the evidence, with the means to assess its rounding if this is the step for that."""
        first, number = evidence.records[0], evidence.records[0].optimizer.number
        if not (first.is_natural and first.passes and self.needs_sites):
            return evidence
        self._natural_steps[number] += 1
        is_last_chance = self._natural_steps[number] >= min(LATEST_STEP, self._options.steps)
        is_due = number not in self._assessed and (is_last_chance or _has_all_gradients(evidence))
        if is_due:
            self._assessed.add(number)
        self._is_waiting = bool(loop_of(first).usage.waiting or self._natural_steps.keys() - self._assessed)
        return replace(evidence, costs=self._costs(evidence)) if is_due else evidence

    def after_judging(self, evidence: Evidence, is_right: bool) -> None:
        first, number = evidence.records[0], evidence.records[0].optimizer.number
        if not (self._options.profile and first.passes) or loop_of(first).provoked or self.overflow:
            return
        # One skipped step shows whether the forward pass overflows, which no lower loss scale would mend.
        is_wanted = self._natural_steps[number] <= self._options.steps if first.is_natural else first.number == 1
        try:
            if is_wanted and (costs := evidence.costs or self._costs(evidence)):
                self._profile(evidence, costs, is_right)
        except CostUnknown as error:
            self.gaps.append(f"what rounding costs on step {first.number}: {error}")

    def _costs(self, evidence: Evidence) -> PlaceCosts | None:
        """Return None if nothing in the step rounds to less than fp32."""
        assert evidence.fp32
        if not isinstance(evidence.fp32.reference, RankReplays):
            self.gaps.append("what rounding costs, since the forward pass spans ranks")
            return None
        reference = PlacedRankReplays(evidence.fp32.reference)
        try:
            survey = reference.survey()
        except CostUnknown as error:
            self.gaps.append(f"what rounding costs: {error}")
            return None
        reduced_in = coarsest(name for record in evidence.records for name in loop_of(record).setup.reduced_in)
        half = DTYPES[reduced_in] if reduced_in != "fp32" and len(evidence.records) > 1 else None
        plan = Plan(is_pinned=True, scale=evidence.fp32.scale)
        return PlaceCosts(reference, plan, survey, half) if survey.places or half else None

    def _profile(self, evidence: Evidence, costs: PlaceCosts, is_right: bool) -> None:
        first, number = evidence.records[0], evidence.records[0].optimizer.number
        half = DTYPES[self._options.as_format] if self._options.as_format else None
        is_other_format = half is not None and half != costs.dtype
        needs_layers = evidence.costs or first.update.skipped or (is_other_format and not self._scale)
        layers = costs.reference.magnitudes() if needs_layers else {}
        survives = ranges.forward_survives(layers, costs, first.weights.shapes)
        if (half or costs.dtype) == torch.float16 and not survives:
            self.overflow = ranges.describe(layers, None, survives)
        if self.overflow or first.update.skipped:
            return
        plan = replace(costs.plan, is_pinned=not costs.survey.has_pins)
        if is_other_format:
            self._scale = self._scale or (ranges.scale_of_a_scaler(layers) if half == torch.float16 else 1.0)
            plan = replace(plan, half=half, scale=self._scale)
        costs = costs.under(plan)
        # The script's own gradient has all of its rounding, but may have a fault too.
        is_real = is_right and not is_other_format and not loop_of(first).doubts
        actual: Sketches = Facts(evidence).gradient.unclipped if is_real else costs.gradient_without()
        yardstick = Yardstick.of(costs.exact, actual, first.weights.shapes)
        if not yardstick.exact:
            return
        self.errors[number].append(StepErrors.of(yardstick, actual))
        if evidence.costs:
            distance = yardstick.measure(actual) if is_real else costs.without(yardstick)
            in_fp16 = ranges.describe(layers, plan.scale if costs.dtype == torch.float16 else None, survives)
            self.gradients[number] = gradient.describe(evidence, costs, yardstick, distance, in_fp16)


def _has_all_gradients(evidence: Evidence) -> bool:
    norms: dict[str, float] = defaultdict(float)
    for record in evidence.records:
        for (name, _, _), shard in record.gradients.sketches.items() if record.gradients else ():
            if shard:
                norms[name] += shard.norm
    return all(norms.values())
