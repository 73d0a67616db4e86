"""Number formats. A format is a mantissa and a range, whether or not torch has a dtype for it."""

import math
from dataclasses import dataclass
from functools import cache

import torch


@dataclass(frozen=True)
class Format:
    """A binary floating-point format with subnormal numbers."""

    mantissa: int
    """The number of bits after the binary point."""
    smallest_normal: float
    largest: float
    dtype: torch.dtype | None = None
    """The dtype that stores this format, if torch has one."""
    truncates: bool = False
    """A kernel may drop the bits that do not fit, and need not round to nearest."""

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding to nearest."""
        return 2.0 ** -(self.mantissa + 1)

    @property
    def flushed_below(self) -> float:
        """Half of the smallest subnormal number, which rounds to zero."""
        return self.smallest_normal * self.roundoff

    def round(self, x: torch.Tensor) -> torch.Tensor:
        """Return the values that this format holds in place of these. What is out of its range is not defined."""
        if self.dtype:
            return x.to(self.dtype)
        magnitudes = x.abs().clamp_(min=self.smallest_normal)
        powers = magnitudes.div_(torch.frexp(magnitudes).mantissa * 2)  # the power of two at or below each
        spacings = powers.mul_(2.0**-self.mantissa)
        steps = x / spacings
        return (steps.trunc_() if self.truncates else steps.round_()).mul_(spacings)


@cache
def format_of(dtype: torch.dtype) -> Format:
    limits = torch.finfo(dtype)
    return Format(round(-math.log2(limits.eps)), limits.smallest_normal, limits.max, dtype)


FP32 = format_of(torch.float32)
FP16 = format_of(torch.float16)
BF16 = format_of(torch.bfloat16)
# Tensor cores read fp32 operands with fp16's mantissa. Whether a library rounds them first is up to its kernel.
TF32 = Format(FP16.mantissa, FP32.smallest_normal, FP32.largest, truncates=True)
