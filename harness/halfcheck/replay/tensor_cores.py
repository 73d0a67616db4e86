"""Gives a noise sample the errors of TF32, in which a GPU may read the operands of its fp32 products."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.replay import operators
from halfcheck.replay.noise import Rounding
from halfcheck.spec.formats import TF32
from halfcheck.tape.modes import Mode
from halfcheck.tape.tape import Operator, Tape
from halfcheck.tensors import tf32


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
