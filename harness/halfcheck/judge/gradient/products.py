"""Boils a gradient down to two inner products for each tensor, and carries noise samples over to a later step."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Products:
    """The inner products of some gradient x with itself and with the true gradient g, for each tensor."""

    xx: np.ndarray
    xg: np.ndarray

    @property
    def norm(self) -> float:
        return math.sqrt(self.xx.sum())


@dataclass(frozen=True)
class StepNoise:
    """The noise samples that set one step's budget. They may clear a later step, but never fail one."""

    names: list[str]
    scale: float
    true: Products
    samples: list[tuple[float, Products]]
    """Each sample with the margin that it needs."""

    def carried_to(self, names: list[str], scale: float, true: Products) -> list[tuple[float, Products]]:
        """Return samples around another true gradient, with errors no larger than these in size or in proportion."""
        if (names, scale) != (self.names, self.scale):
            return []
        before, now = self.true.xx, true.xx
        growth = np.sqrt(np.divide(now, before, out=np.zeros_like(now), where=before > 0))
        shrink = np.minimum(growth, 1)
        carried = []
        for margin, sample in self.samples:
            squared_error = np.maximum(sample.xx - 2 * sample.xg + before, 0) * shrink**2
            along = (sample.xg - before) * shrink * growth
            carried.append((margin, Products(now + 2 * along + squared_error, now + along)))
        return carried
