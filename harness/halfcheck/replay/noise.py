"""The noise model: fp32 arithmetic with the rounding errors that half precision could have made."""

import math
import random
from dataclasses import dataclass, replace

import torch

from halfcheck.spec.formats import FP32, Format, format_of
from halfcheck.spec.precision import FP8, HALF, roundoff

# A sample has as many roundings as a real run, each as large. Kernels add a few inside one operator
# (a bias after a product, attention weights before theirs), and the real run is itself a draw. Three
# times the largest of 64 samples lies some seven standard deviations out, which leaves room for both.
MARGIN = 3.0
# Samples are drawn only while a check would fail, so this bounds the cost of a failure.
MOST_SAMPLES = 64
# A real error in the tail can flip a ReLU that few ordinary samples flip. So in a model with kinks,
# the samples after these are made with MARGIN times the error, instead of being multiplied by it.
PLAIN_SAMPLES = 16
# The largest of all samples is about this many times the first. It sets no budget, only the stated sensitivity.
SPREAD_GROWTH = 2.0
# Roundings of the two scalars that multiply every gradient, the loss scale's share and the mean's 1/n.
# They shift all elements alike and never average out, so they count at their worst.
SCALAR_ROUNDINGS = 2
# Half kernels accumulate in fp32 and round once, while in fp32 every addition rounds. A sum of 2^16
# terms, longer than any layer's, then errs by about the root of that many roundings.
FP32_ROUNDINGS = 2.0**8


def unit(dtype: torch.dtype) -> float:
    """Return the relative error that the model gives one operator."""
    return roundoff(dtype) * (FP32_ROUNDINGS if dtype == torch.float32 else 1)


@dataclass(frozen=True)
class Noise:
    """Names one noise sample. The same name always gives the same rounding errors."""

    seed: str
    amplitude: float = 1.0
    real_kernels: bool = False
    """Kernels that keep intermediate results in half run for real, as they were taped."""
    sketched: bool = False
    """Each gradient is wanted only as its sketch."""
    on_true_grid: bool = False
    """The sample is no sample: it rounds as the formats themselves do."""

    def named(self, part: object) -> "Noise":
        """Return the noise for one part of this sample."""
        return replace(self, seed=f"{self.seed} {part}")


class Rounding:
    """Rounds fp32 values to a coarser format, on a grid that is stretched by a random factor.

    Unlike added noise, this gives equal values equal errors, and flushes small values to zero.
    """

    def __init__(self, noise: Noise, precision: torch.dtype) -> None:
        self.dtypes = {*HALF, *FP8, precision}
        """Values of these dtypes are rounded. Beside half precision, fp32's errors do not count."""
        self.real_kernels = noise.real_kernels
        self._random = random.Random(noise.seed)
        self._amplitude = noise.amplitude
        self._on_true_grid = noise.on_true_grid
        self._grids: dict[object, float] = {}

    def stretch(self) -> float:
        # One octave holds every alignment of the grid. Below 1, underflow comes no later than it really does.
        return 1.0 if self._on_true_grid else 2 ** -self._random.random()

    def grid_of(self, role: object) -> float:
        """Return a stretch that is the same for each call with this role."""
        if role not in self._grids:
            self._grids[role] = self.stretch()
        return self._grids[role]

    def round(self, x: torch.Tensor, dtype: torch.dtype, stretch: float | None = None) -> torch.Tensor:
        """Round on a new grid or, with `stretch`, on that one. Rounding twice on one grid changes nothing."""
        return self.round_to(x, format_of(dtype), stretch)

    def round_to(self, x: torch.Tensor, coarser: Format, stretch: float | None = None) -> torch.Tensor:
        """Do the same for a format that need not have a dtype."""
        amplitude = (self._amplitude if stretch is None else 1) * (FP32_ROUNDINGS if coarser is FP32 else 1)
        return _rounded(x, coarser, stretch or self.stretch(), amplitude)

    def round_scaled(self, x: torch.Tensor, dtype: torch.dtype, role: object) -> torch.Tensor:
        """Round under the scale that takes the tensor's largest magnitude to the largest number of the format.

        Tensors with the same `role` share a grid. A weight has the same errors in every micro-batch and on every rank,
        and a new grid for each would let those average out.
        """
        largest = x.abs().max().item() if x.numel() else 0.0
        if not 0 < largest < math.inf:
            return x
        coarser = format_of(dtype)
        return _rounded(x / largest, coarser, coarser.largest * self.grid_of(role), self._amplitude).mul_(largest)


def _rounded(x: torch.Tensor, coarser: Format, stretch: float, amplitude: float) -> torch.Tensor:
    error = x * stretch
    error.copy_(coarser.round(error)).div_(stretch).sub_(x)
    error.nan_to_num_(0, 0, 0)  # overflow is the skip check's subject, and masks must stay as they are
    return torch.add(x, error, alpha=amplitude, out=error)
