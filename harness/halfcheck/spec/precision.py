"""The precisions that a case can run in."""

import math
from collections.abc import Iterable

import torch

from halfcheck.spec.formats import format_of

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
HALF = (torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
# Training in fp8 gives inputs and weights the finer format, and gradients the wider one.
FP8_FORWARD, FP8_BACKWARD = torch.float8_e4m3fn, torch.float8_e5m2


def name_of(dtype: torch.dtype) -> str:
    return next((name for name, known in DTYPES.items() if known == dtype), str(dtype).removeprefix("torch."))


def coarsest(names: Iterable[str]) -> str:
    """Return the least precise of these dtypes. It is fp32 unless a half dtype is among them."""
    return max({*names, "fp32"} & DTYPES.keys(), key=lambda name: roundoff(DTYPES[name]))


def roundoff(dtype: torch.dtype) -> float:
    """Return the largest relative error of one rounding to nearest."""
    return format_of(dtype).roundoff


def is_finite(tensor: torch.Tensor) -> bool:
    parts = (tensor.real, tensor.imag) if tensor.is_complex() else (tensor,)
    return not tensor.numel() or all(math.isfinite(bound) for part in parts for bound in part.detach().aminmax())
