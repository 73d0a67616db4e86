"""Gives a noise sample the errors of products that read their operands in a coarser format: TF32, or fp8."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from halfcheck import torch_internals
from halfcheck.replay import operators
from halfcheck.replay.noise import Rounding
from halfcheck.spec.formats import TF32
from halfcheck.spec.precision import FP8_BACKWARD, FP8_FORWARD
from halfcheck.tape.modes import Mode
from halfcheck.tape.tape import Operator, Tape
from halfcheck.tensors import tf32

# A linear layer comes down to one of these. Each takes its input and its weight last.
LINEAR_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default, torch.ops.aten.addmm.default)


def settings_for(operator: Operator, tape: Tape) -> frozenset[str]:
    """Return the kinds of operator that may have used TF32 within this taped call."""
    if not tape.tf32:
        return frozenset()
    traits = operators.traits_of(operator.function)
    if traits.equivalent or operators.is_opaque(operator.function):  # it may call any of torch's operators
        dtypes = {value.dtype for value in operator.inputs}
        in_fp32 = dtypes == {torch.float32} and not getattr(operator.function, "half", None)
        return tape.tf32 if in_fp32 else frozenset()
    if traits.tf32_setting in tape.tf32 and all(value.dtype == torch.float32 for value in operator.inputs):
        return tf32.KINDS  # its stand-in may consist of another kind
    return frozenset()


class TensorCores(Mode):
    """Rounds the operands of the products within some taped calls, and within the backward passes of those calls."""

    def __init__(self, tape: Tape, noise: Rounding | None) -> None:
        super().__init__()
        self._tape, self._noise = tape, noise
        self._forward: frozenset[str] = frozenset()
        self._by_node: dict[int, frozenset[str]] = {}

    def forward(self, operator: Operator) -> AbstractContextManager[Any]:
        """Return the context in which to run an operator of the tape."""
        if self._noise and operator in self._tape.in_fp8_layers:
            return Fp8Products(self._tape.in_fp8_layers[operator], self._noise)
        kinds = settings_for(operator, self._tape) if self._noise else None
        return self._rounding(kinds) if kinds else nullcontext()

    def backward(self) -> AbstractContextManager[Any]:
        """Return the context in which to run the backward pass."""
        return self if self._by_node else nullcontext()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Round nothing in this context, in which the backward pass computes a part of the forward pass again."""
        by_node, self._by_node = self._by_node, {}
        try:
            yield
        finally:
            self._by_node = by_node

    @contextmanager
    def _rounding(self, kinds: frozenset[str]) -> Iterator[None]:
        first = torch_internals.next_node_number()
        self._forward = kinds
        with self:
            yield
        self._forward = frozenset()
        self._by_node |= dict.fromkeys(range(first, torch_internals.next_node_number()), kinds)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traits = operators.traits_of(func)
        if traits.operands and traits.tf32_setting in self._kinds():
            args = [self._rounded(x) if position in traits.operands else x for position, x in enumerate(args)]
        return func(*args, **(kwargs or {}))

    def _kinds(self) -> frozenset[str]:
        return self._forward or self._by_node.get(torch_internals.running_node_number(), frozenset())

    def _rounded(self, x: torch.Tensor) -> torch.Tensor:
        assert self._noise
        is_plain_fp32 = x.dtype == torch.float32 and x.layout == torch.strided
        return self._noise.round_to(x, TF32) if is_plain_fp32 else x


class Fp8Products(TorchFunctionMode):
    """Rounds the input, the weight and the incoming gradient of one linear layer's product to fp8.

    This mode acts above autograd, so the backward pass reads the same rounded input and weight, as an fp8 layer's does.
    """

    def __init__(self, layer: str, noise: Rounding) -> None:
        super().__init__()
        self._layer, self._noise = layer, noise

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in LINEAR_PRODUCTS:
            return func(*args, **(kwargs or {}))
        *bias, inputs, weight = args
        product = self._operand(inputs, "input") @ self._operand(weight, "weight")
        if product.requires_grad:
            product.register_hook(self._gradient)
        return product + bias[0] if bias else product  # the bias gets its gradient from before the cast

    def _operand(self, x: torch.Tensor, role: str) -> torch.Tensor:
        error = self._noise.round_scaled(x.detach(), FP8_FORWARD, (self._layer, role)) - x.detach()
        return x + error

    def _gradient(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None:
            return None
        return self._noise.round_scaled(gradient, FP8_BACKWARD, (self._layer, "gradient"))
