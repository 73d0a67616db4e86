"""The same step of two runs, with all that the stages measure of it."""

import math
import operator
import statistics
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from halfcheck.diff import allowance, gaps
from halfcheck.diff.allowance import Growth
from halfcheck.diff.gaps import Gap, norm_of
from halfcheck.diff.runs import RunStep
from halfcheck.replay import noise, sketch
from halfcheck.report.fingerprint import WeightStep
from halfcheck.spec.objective import is_same_factor
from halfcheck.spec.precision import DTYPES, roundoff

BLIND = 0.5  # beyond this share of every gradient, rounding could hide even a factor of two
# An update is the difference of two sketches of the weights, each a sum in fp32 of up to this many blocks at a time.
SUMMED_ROUNDINGS, PLAIN_BLOCKS = 16, 16
UNFELT = 30  # a gradient that is this many times smaller than its allowance is nothing but rounding


@dataclass
class StepPair:
    """What a stage is given. `growth` is that of the earlier steps, until `conclude` adds this one."""

    one: RunStep
    two: RunStep
    growth: Growth
    resumed: RunStep | None
    """The run that began at weights which the other had reached, if one did."""

    @property
    def sides(self) -> tuple[RunStep, RunStep]:
        return self.one, self.two

    def other(self, side: RunStep) -> RunStep:
        return self.two if side == self.one else self.one

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The number of elements of each weight that both steps train."""
        return {name: self.one.run.fingerprint.size_of(name) for name in self.one.weights if name in self.two.weights}

    def weights(self, name: str) -> tuple[WeightStep, WeightStep]:
        return self.one.weights[name], self.two.weights[name]

    @property
    def both_taken(self) -> bool:
        return self.one.step.outcome == self.two.step.outcome == "taken"

    @property
    def is_dealt_alike(self) -> bool:
        return len({(side.step.ranks, side.micro_batches) for side in self.sides}) == 1

    @property
    def has_same_bits(self) -> bool:
        """The step has left both runs with the very same weights."""
        marks = (self.weights(name) for name in self.sizes)
        return all(one.update.checksum == two.update.checksum and one.update == two.update for one, two in marks)

    @cached_property
    def weight_gaps(self) -> list[Gap]:
        """The gaps between the weights before the step, against what storing them in their dtypes allows."""
        found = []
        for name, size in self.sizes.items():
            one, two = self.weights(name)
            allowed = gaps.storage_error((side.step.weights_in for side in self.sides), one.before.norm, size)
            found.append(gaps.between(name, size, one.before, two.before, allowed))
        return found

    def update_rounding(self, name: str) -> float:
        """Return how far apart two updates can seem through the rounding of the weights, and of their sketches."""
        summed = SUMMED_ROUNDINGS * math.sqrt(max(1, self.sizes[name] / (PLAIN_BLOCKS * sketch.BLOCK)))
        stored = sum(noise.SCALAR_ROUNDINGS * roundoff(DTYPES[side.step.masters_in]) for side in self.sides)
        return (stored + summed * roundoff(DTYPES["fp32"])) * self.one.weights[name].before.norm

    @cached_property
    def drifts(self) -> dict[str, float]:
        """The distance between the runs' weights after the step."""
        found = {}
        for name in self.sizes:
            one, two = self.weights(name)
            apart = one.before.sketch + one.update.sketch - two.before.sketch - two.update.sketch
            found[name] = 0.0 if one.update.checksum == two.update.checksum else float(np.linalg.norm(apart))
        return found

    @property
    def ends_alike(self) -> bool:
        """The step has left the runs' fp32 masters as near as those can be, however it got there."""
        if not (self.both_taken and all(side.step.masters_in == "fp32" for side in self.sides)):
            return False
        moves = (max(weight.update.norm for weight in self.weights(name)) for name in self.sizes)
        allowed = (
            self.update_rounding(name) + gaps.unit("fp32") * move for name, move in zip(self.sizes, moves, strict=True)
        )
        return all(map(operator.le, self.drifts.values(), allowed))

    @cached_property
    def hand_factors(self) -> tuple[float, float]:
        """The factor by hand that counts as a part of each run's gradient, as a division by a count does.

        One that changes from step to step may be a clipping, and counts only if it brings the runs together.
        """
        norms = [math.hypot(*(norm_of(side.weights[name].gradient) for name in self.sizes)) for side in self.sides]

        def mismatch(factors: tuple[float, float]) -> float:
            one, two = factors[0] * norms[0], factors[1] * norms[1]
            return abs(one - two) / (one + two or 1.0)

        candidates = list(product(_hand_factors(self.one), _hand_factors(self.two)))
        closest = min(candidates, key=mismatch)
        return candidates[0] if mismatch(candidates[0]) <= 2 * mismatch(closest) else closest

    def gradient_gaps_under(self, factor: float) -> list[Gap]:
        """Return the gaps between the second run's gradients and this multiple of the first run's."""
        factor *= self.hand_factors[0] / self.hand_factors[1]
        allowances = allowance.of_gradients(self.sides, (factor, 1.0), self.sizes, self.growth)
        found = []
        for name, size in self.sizes.items():
            one, two = self.weights(name)
            found.append(gaps.between(name, size, one.gradient, two.gradient, allowances[name], factor))
        return found

    @cached_property
    def gradient_gaps(self) -> list[Gap]:
        return self.gradient_gaps_under(1.0) if self.both_taken else []

    @cached_property
    def sensitivity(self) -> float:
        """The smallest wrong factor on the whole gradient, less 1, that would show."""
        return min((gap.allowed / gap.norm for gap in self.gradient_gaps if gap.norm), default=math.inf)

    @property
    def typical_sensitivity(self) -> float:
        """The smallest error in the gradient of a typical weight alone that would show."""
        return statistics.median_low([gap.allowed / gap.norm for gap in self.gradient_gaps if gap.norm] or [math.inf])

    @property
    def can_tell(self) -> bool:
        return self.sensitivity < BLIND

    @property
    def gradient_differs(self) -> bool:
        return self.can_tell and bool(gaps.beyond(self.gradient_gaps))

    @cached_property
    def gradient_factor(self) -> float | None:
        """The number that the second run's gradient is times the first run's, if it differs in nothing else."""
        sharp = [gap.name for gap in self.gradient_gaps if gap.allowed < BLIND * gap.norm]
        marks = [(one.gradient, two.gradient) for one, two in map(self.weights, sharp)]
        ratios = [
            math.copysign(two.norm / one.norm, float(np.dot(one.sketch, two.sketch)))
            for one, two in marks
            if one and two and one.norm
        ]
        if not (self.gradient_differs and ratios):
            return None
        factor = statistics.median(ratios) * self.hand_factors[1] / self.hand_factors[0]
        return factor if factor and not gaps.beyond(self.gradient_gaps_under(factor)) else None

    @property
    def losses(self) -> tuple[float, float] | None:
        one, two = self.one.step.loss, self.two.step.loss
        return None if one is None or two is None else (one * self.hand_factors[0], two * self.hand_factors[1])

    def loss_allowance(self, is_strict: bool) -> float:
        """Return how far rounding can part the losses. If it is to decide alone, it has to be `is_strict`."""
        allowed = 0.0
        for side, factor in zip(self.sides, self.hand_factors, strict=True):
            step = side.step
            sampled = step.loss_noise * (allowance.widening(step.noise_samples, 1) if is_strict else 1.0)
            allowed += factor * (sampled + noise.SCALAR_ROUNDINGS * gaps.unit(step.computed_in) * abs(step.loss or 0))
        for name, drift in self.growth.drifts.items():
            if name in self.sizes:  # to first order, drift moves the loss by its inner product with the gradient
                allowed += noise.MARGIN * drift * self.hand_factors[0] * norm_of(self.one.weights[name].gradient)
        return allowed

    def loss_differs(self, is_strict: bool) -> bool:
        if self.losses is None or (is_strict and (self.growth.has_drifted or not self.both_taken)):
            return False
        pairs = (self.losses, (self.one.step.loss or 0.0, self.two.step.loss or 0.0))
        return min(abs(one - two) for one, two in pairs) > self.loss_allowance(is_strict)

    @cached_property
    def received_gaps(self) -> list[Gap]:
        """The gaps between the gradients that the optimizers were given, after clipping and edits."""
        # A clipped gradient also has the error of the norm.
        total = math.hypot(*(gap.norm for gap in self.gradient_gaps))
        clips_by_norm = any(side.step.clip or side.step.edited_at for side in self.sides)
        of_norm = math.hypot(*(gap.allowed for gap in self.gradient_gaps)) / total if total and clips_by_norm else 0.0
        keeps_errors = any(side.step.edited_at or (side.step.clip and side.step.clip.by_value) for side in self.sides)
        found = []
        for gap in self.gradient_gaps:
            one, two = (weight.received for weight in self.weights(gap.name))
            norm = max(norm_of(one), norm_of(two))
            allowed = (gap.allowed / gap.norm + of_norm) * norm if gap.norm else gap.allowed
            if keeps_errors:  # clipping by value can leave an error whole while it cuts the norm
                allowed = max(allowed, gap.allowed * self.hand_factors[1])
            found.append(gaps.between(gap.name, self.sizes[gap.name], one, two, allowed))
        return found

    @cached_property
    def has_same_inputs(self) -> bool:
        """The optimizers have had the very same weights and gradients on every step so far, and on this one."""
        for one, two in map(self.weights, self.sizes):
            if one.before != two.before or one.received != two.received:
                return False
        return self.growth.has_same_gradients

    def conclude(self) -> None:
        """Add this step to the growth."""
        growth = self.growth
        growth.has_same_gradients = self.has_same_inputs
        growth.felt |= {gap.name for gap in self.gradient_gaps if gap.allowed < UNFELT * gap.norm}
        descents = [sum(side.weights[name].descent for name in self.sizes) for side in self.sides]
        if any(weight.update.norm for side in self.sides for weight in side.weights.values()):
            # Half weights lose a part of the update, which shows in the descent and not in the gradient.
            lost = abs(descents[0] - descents[1]) / (max(map(abs, descents)) or 1.0)
            growth.summed_share += max(gaps.total_share(self.received_gaps), lost)
        growth.last |= {name: self.weights(name) for name in self.sizes}
        growth.drifts |= self.drifts
        growth.steps += 1


def _hand_factors(side: RunStep) -> list[float]:
    factors = [step.hand_factor for step in side.run.steps if step.outcome == "taken"]
    is_steady = len(factors) > 1 and all(is_same_factor(factor, factors[0]) for factor in factors)
    return [side.step.hand_factor] if is_steady else [1.0, side.step.hand_factor]
