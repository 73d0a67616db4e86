"""Decides from the repetitions of one gradient whether the loss scale changes what the optimizer receives.

The runs are made under the script's scale, twice under a scale of 1, and under the script's scale again. A script's
edits may vary from step to step by right, as with added noise or a count of tokens, so the two runs under each scale
measure that scatter. Only a gap between the scales that is far larger counts.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations, product
from typing import Literal

import numpy as np

from halfcheck.record.step import StepRecord
from halfcheck.replay.noise import MARGIN
from halfcheck.spec.objective import SAME_FACTOR

# A count of tokens can happen to fall alike in both runs under each scale. It hardly doubles between them as well.
SMALLEST_FACTOR = 2.0


@dataclass(frozen=True)
class Runs:
    """The repetitions so far, joined from all ranks."""

    scales: list[float]
    products: np.ndarray

    @classmethod
    def of(cls, records: list[StepRecord]) -> "Runs | None":
        parts = [record.loop.repetition for record in records if record.loop and record.loop.repetition]
        if len(parts) < len(records) or len({len(part.scales) for part in parts}) != 1:
            return None
        products = np.sum([part.products for part in parts], axis=0)
        usable = np.isfinite(products).all() and (products.diagonal() > 0).all() and 1 in parts[0].scales
        return cls(parts[0].scales, products) if usable else None

    @property
    def ratio(self) -> float:
        """The size of the gradient under the script's scale, over that under a scale of 1."""
        return math.sqrt(self.products[0, 0] / self.products.diagonal()[self.scales.index(1)])

    @property
    def turn(self) -> float:
        """The sine of the angle between those two gradients."""
        return self._turn(0, self.scales.index(1))

    @property
    def outcome(self) -> Literal["same", "differs", "open"]:
        scaled = [run for run, scale in enumerate(self.scales) if scale != 1]
        unscaled = [run for run, scale in enumerate(self.scales) if scale == 1]
        across = list(product(scaled, unscaled))
        if any(max(self._stretch(*pair), self._turn(*pair)) <= SAME_FACTOR for pair in across):
            return "same"
        if min(len(scaled), len(unscaled)) < 2:
            return "open"

        def gap(distance: Callable[[int, int], float]) -> float:
            return min(distance(*pair) for pair in across)

        def scatter(distance: Callable[[int, int], float], runs: list[int]) -> float:
            return max(distance(*pair) for pair in combinations(runs, 2))

        size_scatter = max(scatter(self._stretch, scaled), scatter(self._stretch, unscaled))
        if gap(self._stretch) > math.log(SMALLEST_FACTOR) + MARGIN * size_scatter:
            return "differs"
        # Noise that is added to a scaled gradient scatters the runs without a scale, and only those.
        turn_scatter = min(scatter(self._turn, scaled), scatter(self._turn, unscaled))
        return "differs" if gap(self._turn) > MARGIN * (SAME_FACTOR + MARGIN * turn_scatter) else "open"

    def _stretch(self, one: int, other: int) -> float:
        return abs(math.log(self.products[one, one] / self.products[other, other])) / 2

    def _turn(self, one: int, other: int) -> float:
        squared_cosine = self.products[one, other] ** 2 / (self.products[one, one] * self.products[other, other])
        return math.sqrt(max(0.0, 1 - squared_cosine))
