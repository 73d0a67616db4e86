"""Keeps fp8 out of a replay, inside custom functions and their backward passes too.

A value in fp8 is a number times a scale, and the script's own operators apply that scale. So a replay only has to leave
out the cast. A noise sample rounds there instead, as it does for any other format.
"""

from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.replay.noise import Rounding
from halfcheck.spec.formats import format_of
from halfcheck.spec.precision import FP8
from halfcheck.tape.modes import Mode

LIMITS = {format_of(dtype).largest for dtype in FP8}


def is_saturation(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Tell whether a call clamps a tensor to the range of an fp8 format."""
    is_clamp = func in (torch.ops.aten.clamp.default, torch.ops.aten.clamp_.default)
    return is_clamp and (args[2] if len(args) > 2 else kwargs.get("max")) in LIMITS


class WithoutFp8(Mode):
    """Has each cast to fp8 return fp32."""

    def __init__(self, noise: Rounding | None = None) -> None:
        super().__init__()
        self._noise = noise

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A tensor subclass, such as torchao's, is to call its operators on plain tensors first.
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        if func is torch_internals.SCALED_MM:
            return _scaled_product(*args, **kwargs)
        if func is not torch_internals.TO_COPY or kwargs.get("dtype") not in FP8:
            return func(*args, **kwargs)
        wide = func(*args, **kwargs | {"dtype": torch.float32})
        return self._noise.round(wide, kwargs["dtype"]) if self._noise else wide


def _scaled_product(
    left: torch.Tensor,
    right: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    *_: Any,
    **__: Any,
) -> torch.Tensor:
    """Stand in for the product of fp8 matrices, with a scale for each whole matrix or for each row and column."""
    product = (left.float() * scale_a) @ (right.float() * scale_b)
    return product if bias is None else product + bias
