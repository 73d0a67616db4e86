"""Runs an operator in its taped dtypes: to measure its own rounding, or because it has no fp32 form.

One rounding does not describe every kernel's error. On a CPU, the gradient of a LayerNorm's bias is summed row by row
in bf16, and loses most of its later terms. That is plain PyTorch's doing, so no stack is blamed for it.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from halfcheck.errors import NoReference
from halfcheck.replay import operators
from halfcheck.spec.precision import HALF
from halfcheck.tape.functions import CustomFunction, name_of_kernel
from halfcheck.tape.tape import Operator, Tape, flat, mapped

_half_only: dict[Any, str] = {}  # the kernels that have refused fp32 in this process, with their names


def run(operator: Operator, args: list[Any], kwargs: dict[str, Any], stretch: float | None, tape: Tape) -> Any:
    """Run an operator in fp32. An opaque kernel that refuses that runs in its taped dtypes, now and from now on."""
    if not operators.is_opaque(operator.function) or not _has_half_argument(operator):
        return operators.run(operator, args, kwargs, tape.confirmed)
    if _kernel_of(operator.function) not in _half_only:
        try:
            return operators.run(operator, args, kwargs, tape.confirmed)
        except (NoReference, torch.OutOfMemoryError):
            raise
        except Exception:  # each library has its own way to refuse; any other error comes again below
            pass
    results = run_as_taped(operator, args, kwargs, stretch, tape)
    _half_only[_kernel_of(operator.function)] = name_of_kernel(operator.function)
    return results


def has_no_fp32_form(function: Any) -> bool:
    """Tell whether an earlier replay has had to run this kernel in its taped dtypes."""
    return _kernel_of(function) in _half_only


def not_judged() -> Iterator[str]:
    """Yield a line of the verdict for each kernel that the replays so far had to run in half precision."""
    for name in _half_only.values():
        yield (
            f"the rounding inside {name}: it has no fp32 form, so the replay ran it in half precision. "
            "halfcheck.register_stand_in gives it one"
        )


def run_as_taped(operator: Operator, args: list[Any], kwargs: dict[str, Any], stretch: float | None, tape: Tape) -> Any:
    """Run an operator, or its stand-in, and the backward pass in the taped dtypes, and return fp32 results.

    The incoming gradient is multiplied by `stretch` for that. With None, it is brought to where half loses least.
    """
    taped_args = list(flat([*operator.args, *operator.kwargs.values()]))
    pairs = zip(flat([*args, *kwargs.values()]), taped_args, strict=True)
    floats = [(x, taped.dtype) for x, taped in pairs if _is_float(x)]
    section = _HalfSection(stretch, tape.threads)
    narrow = iter(_Narrow.apply(section, [dtype for _, dtype in floats], *(x for x, _ in floats)))
    as_taped = iter(taped_args)

    def swap(x: Any) -> Any:
        taped = next(as_taped)
        if isinstance(x, torch.dtype):
            return taped
        return next(narrow) if _is_float(x) else x

    positional = mapped(swap, args)
    named = dict(zip(kwargs, mapped(swap, kwargs.values()), strict=True))
    with thread_count(tape.threads):
        results = list(flat([operators.run(operator, positional, named, tape.confirmed)]))
    wide = iter(_Widen.apply(section, *filter(_is_float, results)))
    results = [next(wide) if _is_float(x) else x for x in results]
    return args[0].copy_(results[0]) if any(x is operator.args[0] for x in operator.written) else results


@dataclass
class _HalfSection:
    """A part of a replay's graph that is in the taped dtypes. The backward pass enters it at `_Widen`."""

    stretch: float | None
    threads: int
    applied_stretch: float = 1.0
    outer_threads: int = 1


class _Narrow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, section: _HalfSection, dtypes: list[torch.dtype], *wide: torch.Tensor) -> Any:
        ctx.section = section
        return _copies(ctx, wide, dtypes)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        torch.set_num_threads(ctx.section.outer_threads)
        return None, None, *(None if x is None else x.float() / ctx.section.applied_stretch for x in gradients)


class _Widen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, section: _HalfSection, *narrow: torch.Tensor) -> Any:
        ctx.section, ctx.dtypes = section, [x.dtype for x in narrow]
        return _copies(ctx, narrow, [torch.float32] * len(narrow))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        section = ctx.section
        # A backward pass is linear, so stretching its input gives each sample other errors.
        section.applied_stretch = section.stretch or _towards_one([x for x in gradients if x is not None])
        section.outer_threads = torch.get_num_threads()
        torch.set_num_threads(section.threads)
        pairs = zip(gradients, ctx.dtypes, strict=True)
        return None, *(None if x is None else (x * section.applied_stretch).to(dtype) for x, dtype in pairs)


def _copies(ctx: Any, tensors: tuple[torch.Tensor, ...], dtypes: list[torch.dtype]) -> tuple[torch.Tensor, ...]:
    """Return copies in other dtypes as a function's results. Each needs a gradient only if its original does."""
    copies = tuple(x.to(dtype, copy=True) for x, dtype in zip(tensors, dtypes, strict=True))
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(copy for copy, x in zip(copies, tensors, strict=True) if not x.requires_grad))
    return copies


@contextmanager
def thread_count(count: int) -> Iterator[None]:
    """Compute with this many threads. How a kernel splits its work decides how it rounds."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _towards_one(gradients: list[torch.Tensor]) -> float:
    """Return the power of two that brings the largest of these elements to just below 1."""
    largest = max((gradient.abs().max().item() for gradient in gradients if gradient.numel()), default=0.0)
    return 2.0 ** -math.frexp(largest)[1]


def _kernel_of(function: Any) -> Any:
    return function.kind if isinstance(function, CustomFunction) else function


def _has_half_argument(operator: Operator) -> bool:
    return any(getattr(x, "dtype", None) in HALF for x in flat([*operator.args, *operator.kwargs.values()]))


def _is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()
