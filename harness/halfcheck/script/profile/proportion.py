"""Puts the error of rounding beside the difference between batches, and tells its bias from its noise."""

import math
import statistics
from dataclasses import dataclass
from itertools import combinations, pairwise

import torch

from halfcheck.judge.cost.distances import Sketches, Yardstick
from halfcheck.report.profile import Proportion
from halfcheck.tensors.values import inner, norm

STANDARD_ERRORS = 4  # by chance, the mean of four steps is that far from zero in 3% of the runs


@dataclass(frozen=True)
class StepErrors:
    """The fp32 gradient of one step, and the error that rounding put on it."""

    exact: Sketches
    errors: Sketches

    @classmethod
    def of(cls, yardstick: Yardstick, actual: Sketches) -> "StepErrors":
        return cls(yardstick.exact, {name: actual[name] - exact for name, exact in yardstick.exact.items()})


def describe(steps: list[StepErrors], tensor: str) -> Proportion | None:
    """Return the figures of the whole gradient, and of this tensor. It takes two steps."""
    steps = [step for step in steps if tensor in step.exact]
    if len(steps) < 2:
        return None
    names = [name for name in steps[0].exact if all(name in step.exact for step in steps)]
    return Proportion(
        steps=len(steps),
        between_batches=_between_batches(steps, names),
        worst_between_batches=_between_batches(steps, [tensor]),
        repeated=_repeated([step.errors[tensor] for step in steps]),
        gradient_repeated=_repeated([step.exact[tensor] for step in steps]),
        shrinkage=_steady_mean([_shrinkage(step, tensor) for step in steps]),
    )


def _between_batches(steps: list[StepErrors], names: list[str]) -> float:
    return statistics.fmean(
        math.hypot(*(norm(later.exact[name] - earlier.exact[name]) for name in names))
        / math.hypot(*(norm(later.exact[name]) for name in names))
        for earlier, later in pairwise(steps)
    )


def _repeated(tensors: list[torch.Tensor]) -> float:
    """Return the share of the squared norm that all these tensors have in common. Independent ones have none."""
    common = statistics.fmean(inner(*pair) for pair in combinations(tensors, 2))
    return max(common, 0.0) / (statistics.fmean(norm(each) ** 2 for each in tensors) or 1.0)


def _steady_mean(values: list[float]) -> float:
    """Return the mean, or 0 if it could well be chance."""
    mean = statistics.fmean(values)
    return mean if abs(mean) > STANDARD_ERRORS * statistics.stdev(values) / math.sqrt(len(values)) else 0.0


def _shrinkage(step: StepErrors, name: str) -> float:
    return -inner(step.errors[name], step.exact[name]) / norm(step.exact[name]) ** 2
