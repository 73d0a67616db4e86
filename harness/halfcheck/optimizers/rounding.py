"""What rounding can make of an optimizer's results: in fp32, and where the half weights themselves are updated."""

import math
from dataclasses import astuple, dataclass

import numpy as np
import torch

from halfcheck.spec.precision import HALF, roundoff

# The longest chain is Adam's update: two bias corrections, two roots, eps, three divisions, the
# learning rate, the decay and the subtraction, with five settings that a kernel may round to fp32.
ROUNDINGS = 16
FP32_ERROR = ROUNDINGS * roundoff(torch.float32)
# Only tensors round to half. For Adam's move those are two moments, a root, eps, two divisions and two products.
HALF_ROUNDINGS = 8
# A moment that is carried to the next step is multiplied, and then added to.
CARRIED_ROUNDINGS = 2
# The chance that rounding at random is taken for biased, in one test of it.
FALSE_ALARM = 1e-9


@dataclass(frozen=True)
class Move:
    """The fp32 update of a weight, which decays and then loses `descent`."""

    descent: np.ndarray
    allowed: np.ndarray
    """How far off `descent` may be."""
    decay: float = 0.0
    """The share of the weight that decoupled weight decay takes."""


@dataclass(frozen=True)
class Bias:
    """How far weights that are rounded at random fell short of their descent. All is counted in spacings."""

    due: float = 0.0
    shortfall: float = 0.0
    slack: float = 0.0
    variance: float = 0.0

    def __add__(self, other: "Bias") -> "Bias":
        return Bias(*(own + theirs for own, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def allowed(self) -> float:
        """Bernstein's bound on a sum of independent errors, each below 1."""
        odds = math.log(2 / FALSE_ALARM)
        return self.slack + math.sqrt(2 * self.variance * odds) + 2 * odds / 3


class Arithmetic:
    def __init__(self, dtype: torch.dtype, stochastic: bool = False, compensated: bool = False) -> None:
        """If `compensated`, the optimizer may carry what rounding lost into later steps, as Kahan summation does."""
        self.half, self._info = dtype in HALF, torch.finfo(dtype)
        self.stochastic = stochastic and self.half
        self._compensated = compensated and self.half
        # Stochastic rounding may choose the further of two neighbours.
        unit = 2 * roundoff(dtype) if self.stochastic else roundoff(dtype)
        self.error = (HALF_ROUNDINGS if self.half else ROUNDINGS) * unit
        """The relative error of a term that was computed in this step."""
        self.carried = CARRIED_ROUNDINGS * unit if self.half else self.error
        """The relative error of a moment that was carried over."""
        # Kernels may flush fp32's subnormal numbers. They compute on halves in fp32, and so keep those of half.
        self.tiny = self._info.smallest_normal * (self._info.eps * HALF_ROUNDINGS if dtype == torch.float16 else 1)

    def underflow(self, x: np.ndarray) -> np.ndarray | float:
        """Return the error of `x` times a small setting, where the setting and the product both round to half."""
        return self.tiny * (1 + abs(x)) if self.half else 0.0

    def last_rounding(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Return how far from the new weights the exact result of their update can have been."""
        if not self.half:
            return self._info.eps / 2 * abs(new)
        return self.spacing(new) / (1 if self.stochastic else 2) + self._compensation(old, old - new)

    def spacing(self, x: np.ndarray) -> np.ndarray:
        """Return the distance from each value's lower neighbour in this dtype to its upper one."""
        return np.ldexp(self._info.eps, np.frexp(np.maximum(abs(x), self._info.smallest_normal))[1] - 1)

    def bounds(self, weight: np.ndarray, move: Move) -> tuple[np.ndarray, np.ndarray]:
        """Return the lowest and the highest weights that this update can give."""
        decay = move.decay * weight
        own = FP32_ERROR * abs(weight) * (abs(decay) + abs(move.descent) > 0)
        if not self.half:
            exact, allowed = weight - decay - move.descent, own + move.allowed + self.tiny
            return exact - allowed, exact + allowed
        allowed = own + move.allowed + self.error * abs(decay) + self._compensation(weight, move.descent)
        # On a CPU, torch's foreach kernels round the factor of the decay to half before they multiply by it.
        scaled = weight * self._round(np.array(1 - move.decay), np.rint)
        ends = []
        for sign, either, outermost in ((-1, np.floor, np.minimum), (1, np.ceil, np.maximum)):
            to_integer = either if self.stochastic else np.rint
            descent = move.descent - sign * allowed
            # A kernel rounds once. Separate operators round the first of the two terms too, whichever that is.
            firsts = (
                self._round(weight - decay, to_integer) - descent,
                self._round(scaled, to_integer) - descent,
                self._round(weight - descent, to_integer) - decay,
            )
            ends.append(self._round(outermost.reduce([weight - decay - descent, *firsts]), to_integer))
        return ends[0], ends[1]

    def bias(self, weight: np.ndarray, new: np.ndarray, move: Move) -> Bias:
        exact = weight * (1 - move.decay) - move.descent
        spacing = self.spacing(np.maximum(abs(weight), abs(exact)))
        descent, decay = abs(move.descent) / spacing, abs(move.decay * weight) / spacing
        return Bias(
            due=descent.sum(),
            shortfall=(np.sign(move.descent) * (new - exact) / spacing).sum(),
            slack=(move.allowed / spacing + np.minimum(decay, 1 / 2)).sum(),  # the decay may be rounded to nearest
            variance=(np.minimum(descent, 1 / 4) + np.minimum(decay, 1 / 4)).sum(),
        )

    def _compensation(self, weight: np.ndarray, descent: np.ndarray) -> np.ndarray | float:
        """Return the most that the last step can have left over: from rounding the weight, and its own descent."""
        if not self._compensated:
            return 0.0
        return self.spacing(weight) / (1 if self.stochastic else 2) + self.error * abs(descent).max()

    def _round(self, x: np.ndarray, to_integer: np.ufunc) -> np.ndarray:
        spacing = self.spacing(x)
        return to_integer(x / spacing) * spacing
