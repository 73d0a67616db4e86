"""Runs the real half kernel for operators that may add up many terms in half precision.

One rounding does not describe their error. On a CPU, the gradient of a LayerNorm's bias is summed row by row in
bf16, and loses most of its later terms. That is plain PyTorch's doing, so no stack is blamed for it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from halfcheck.tape.tape import Operator, flat, mapped


def run_as_taped(operator: Operator, args: list[Any], kwargs: dict[str, Any], stretch: float, threads: int) -> Any:
    """Run an operator and its backward pass in the dtypes that it was taped in, and return fp32 results."""
    pairs = zip(flat([*args, *kwargs.values()]), flat([*operator.args, *operator.kwargs.values()]), strict=True)
    floats = [(x, taped.dtype) for x, taped in pairs if _is_float(x)]

    def call(narrow: list[torch.Tensor]) -> Any:
        rest = iter(x.clone() if operator.written else x for x in narrow)

        def swap(x: Any) -> Any:
            return next(rest) if _is_float(x) else x

        positional = mapped(swap, args)
        return operator.function(*positional, **dict(zip(kwargs, mapped(swap, kwargs.values()), strict=True)))

    results = _Kernel.apply(call, [dtype for _, dtype in floats], stretch, threads, *(x for x, _ in floats))
    return args[0].copy_(results[0]) if any(x is operator.args[0] for x in operator.written) else results


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, dtypes: list[torch.dtype], stretch: float, threads: int, *wide: Any) -> Any:
        ctx.stretch, ctx.threads = stretch, threads
        ctx.inputs = [
            x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad)
            for x, dtype in zip(wide, dtypes, strict=True)
        ]
        with torch.enable_grad(), thread_count(threads):
            results = list(flat([call(ctx.inputs)]))
        ctx.result = results[0]  # the others are statistics and indices
        outputs = tuple(x.detach().float() if _is_float(x) else x for x in results)
        ctx.mark_non_differentiable(*filter(torch.is_tensor, outputs[1:]))
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor, *_: Any) -> Any:
        # A backward pass is linear, so stretching its input gives each sample other errors.
        with thread_count(ctx.threads):
            ctx.result.backward((gradient * ctx.stretch).to(ctx.result.dtype))
        return None, None, None, None, *(None if x.grad is None else x.grad.float() / ctx.stretch for x in ctx.inputs)


@contextmanager
def thread_count(count: int) -> Iterator[None]:
    """Compute with this many threads. How a kernel splits its work decides how it rounds."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()
