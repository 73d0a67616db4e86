"""Measures how much of each tensor the casts to fp8 lose, which tells whether their scales fit."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.record.kernels import Fp8Cast
from halfcheck.replay.fp8 import is_saturation
from halfcheck.spec.formats import format_of
from halfcheck.spec.precision import FP8, name_of


class Fp8Casts:
    """Is shown every operator before it runs, in forward and backward passes alike."""

    def __init__(self, place: Callable[[], str]) -> None:
        """`place()` names the line or the layer that is running."""
        self._place = place
        self.dtypes: set[torch.dtype] = set()
        """Those that have been cast to so far."""
        self._worst: dict[tuple[str, bool], Fp8Cast] = {}
        self._clamped: tuple[weakref.ref[torch.Tensor], torch.Tensor] | None = None  # a result, and its input

    def is_of_interest(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if func is torch_internals.TO_COPY:
            return kwargs.get("dtype") in FP8 and args[0].dtype not in FP8
        return is_saturation(func, args, kwargs)

    def note(self, func: Any, before: torch.Tensor, source: torch.Tensor, result: torch.Tensor) -> None:
        """`before` is a copy of the operator's first argument, `source`."""
        if func is not torch_internals.TO_COPY:  # what is cut off ahead of the cast is lost just the same
            self._clamped = weakref.ref(result), before
            return
        if self._clamped and self._clamped[0]() is source:
            before = self._clamped[1]
        self._clamped = None
        self.dtypes.add(result.dtype)
        true = before.float()
        if not (true.any() and true.isfinite().all()):
            return
        cast = Fp8Cast(
            place=self._place(),
            in_backward=torch_internals.in_backward_pass(),
            dtype=name_of(result.dtype),
            error=float((result.float().nan_to_num() - true).norm() / true.norm()),
            allowed=format_of(result.dtype).roundoff,
            reach=float(true.abs().max()) / format_of(result.dtype).largest,
            flushed=1 - int(result.float().count_nonzero()) / int(true.count_nonzero()),
        )
        earlier = self._worst.get((cast.place, cast.in_backward))
        if not earlier or cast.error / cast.allowed > earlier.error / earlier.allowed:
            self._worst[cast.place, cast.in_backward] = cast

    def take(self) -> list[Fp8Cast]:
        """Return the worst cast of each place since the last call."""
        worst, self._worst = self._worst, {}
        return list(worst.values())
