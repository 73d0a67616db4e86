"""Works out how far apart the gradients of two right runs can be, as their weights drift apart step by step.

The allowance has three parts, all measured:

1. The rounding in this step, from each run's own noise samples.
2. The part of the drift that has no direction, as when Adam turns a tiny error into a whole step. Each run has measured
   what a random shake of its weights does to the gradient, and that is scaled to the drift that there really is.
3. The part of the drift that follows the gradient, to which the model is far more sensitive. The earlier steps have
   differed by some share, so this is that share of the change that a whole step brings to the gradient.
"""

import math
from dataclasses import dataclass, field

from halfcheck.diff import gaps
from halfcheck.diff.gaps import norm_of
from halfcheck.diff.runs import RunStep
from halfcheck.replay import noise
from halfcheck.report.fingerprint import WeightStep

RARE = 1e-3  # the chance that samples come out too small even after `widening`; the margin comes on top of that
MOST_FREEDOM = 32  # the errors of a tensor's elements are taken for at most this many independent numbers
SMALLEST = 1e-30  # kernels may flush what is smaller


@dataclass
class Growth:
    """What the steps so far have shown of the two runs. Each dict has an entry for each weight that they stepped."""

    last: dict[str, tuple[WeightStep, WeightStep]] = field(default_factory=dict)
    drifts: dict[str, float] = field(default_factory=dict)
    """The distance between the runs' weights."""
    felt: set[str] = field(default_factory=set)
    """The weights on which the loss depends. Others, such as a bias of attention's keys, may drift to no effect."""
    summed_share: float = 0.0
    """The sum over the steps of the share by which they differed."""
    largest: dict[tuple[str, str], float] = field(default_factory=dict)
    """The largest value so far of some figures, each by its weight and its key."""
    steps: int = 0
    has_same_gradients: bool = True
    """The optimizers have been given the very same gradients on every step."""
    has_same_rows: bool = False
    """The rows of some step were seen to be the same, so that the runs lay them out alike."""

    @property
    def has_drifted(self) -> bool:
        return any(self.drifts.values())

    def largest_with(self, name: str, key: str, value: float) -> float:
        """Note this step's value of a figure, and return the largest so far."""
        self.largest[name, key] = max(self.largest.get((name, key), 0.0), value)
        return self.largest[name, key]


def widening(samples: int, size: int) -> float:
    """Return the factor that makes up for few samples of few elements, which may all be small by chance."""
    return RARE ** (-1 / (samples * max(1, min(size, MOST_FREEDOM))))


def of_gradients(
    sides: tuple[RunStep, RunStep], factors: tuple[float, float], sizes: dict[str, int], growth: Growth
) -> dict[str, float]:
    """Return the allowance for each weight, if each run's gradient is multiplied by its factor."""
    reaches = [_reach(side, index, growth) for index, side in enumerate(sides)]
    allowances = {}
    for name, size in sizes.items():
        noises, floors, drifts, changes = [], [], [], []
        for index, (side, factor) in enumerate(zip(sides, map(abs, factors), strict=True)):
            step, weight = side.step, side.weights[name]
            noises.append(factor * weight.noise * widening(step.noise_samples, size))
            floors.append(factor * noise.SCALAR_ROUNDINGS * gaps.unit(step.computed_in) * norm_of(weight.gradient))
            drifts.append(factor * reaches[index] * weight.drift * widening(step.drift_samples, size))
            earlier = growth.last[name][index].gradient if name in growth.last else None
            changes.append(factor * gaps.between(name, size, earlier, weight.gradient, 0.0).distance)
        grown = min(drifts) + growth.summed_share * max(changes) if growth.has_drifted else 0.0
        allowances[name] = math.hypot(*noises) + sum(floors) + noise.MARGIN * grown + SMALLEST
    return allowances


def _reach(side: RunStep, index: int, growth: Growth) -> float:
    """Return how many times the effect of this run's shake the drift can have."""
    shakes = {name: growth.last[name][index].shake for name in growth.felt}
    ratio = max((growth.drifts[name] / shake for name, shake in shakes.items() if shake), default=0.0)
    # The number of kinks that flip grows as the drift does, and their errors add in squares.
    return max(ratio, math.sqrt(ratio)) if side.step.is_kinked else ratio
