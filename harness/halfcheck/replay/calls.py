"""Takes single calls of custom kernels out of a replay, so that each can be run again on other inputs."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.errors import NoReference
from halfcheck.replay import operators
from halfcheck.replay.fp8 import WithoutFp8, is_saturation
from halfcheck.replay.replay import Replay
from halfcheck.replay.weights import SHAKE, ReplayWeights
from halfcheck.spec.precision import HALF
from halfcheck.tape.recorder import is_float
from halfcheck.tape.tape import Operator, Tape, Value, flat, mapped
from halfcheck.tensors.values import norm

Tensors = dict[int, torch.Tensor]  # by the position among a call's flattened arguments or results


@dataclass
class KernelCall:
    """One call of an operator, with the fp32 arguments that it had in a replay."""

    operator: Operator
    args: list[Any]
    kwargs: dict[str, Any]
    inputs: Tensors
    """The arguments that need a gradient."""
    incoming: Tensors = field(default_factory=dict)
    """The gradient that each result got, if it got one."""
    shadows: dict[int, int] = field(default_factory=dict)
    """The arguments that are rounded copies of an input, and are read in its place, each with that input."""

    def forward(self, inputs: Tensors) -> Tensors:
        """Return the results that get a gradient, for these inputs in place of the call's own."""
        positions = iter(range(len(list(flat([*self.args, *self.kwargs.values()])))))
        inputs = inputs | {shadow: inputs[source].detach() for shadow, source in self.shadows.items()}

        def fresh(argument: Any) -> Any:
            position = next(positions)
            return _copy(inputs.get(position, argument))  # a kernel may overwrite its arguments

        args = mapped(fresh, self.args)
        kwargs = dict(zip(self.kwargs, mapped(fresh, self.kwargs.values()), strict=True))
        results = list(flat([operators.run(self.operator, args, kwargs, pinned=False)]))
        return {position: results[position] for position in self.incoming}

    def find_shadows(self) -> None:
        """Find the copies that stand for an input, as a half weight does for a master that only takes the gradient."""
        for position, copy in enumerate(flat([*self.args, *self.kwargs.values()])):
            if position in self.inputs or not is_float(copy):
                continue
            for source, x in self.inputs.items():
                # The input has been shaken, and the copy has not.
                if copy.shape == x.shape and norm(copy - x) < 2 * SHAKE * norm(x) and self._ignores(source):
                    self.shadows[position] = source

    def _ignores(self, position: int) -> bool:
        as_is, changed = self.forward(self.inputs), self.forward(self.inputs | {position: -2 * self.inputs[position]})
        return all(torch.equal(as_is[at], changed[at]) for at in as_is)

    def backward(self, incoming: Tensors) -> Tensors:
        """Return the gradient that the call's own backward pass gives each input."""
        leaves = {position: x.detach().requires_grad_() for position, x in self.inputs.items()}
        with torch.enable_grad():
            results = self.forward(leaves)
        torch.autograd.backward(list(results.values()), [incoming[position].clone() for position in results])
        return {
            position: torch.zeros_like(x) if x.grad is None else x.grad.to_dense() for position, x in leaves.items()
        }


def capture(
    tape: Tape, weights: ReplayWeights, wanted: Collection[Operator], backward: bool
) -> dict[Operator, KernelCall]:
    """Replay a tape, and return the calls of these operators. With `backward`, they have their incoming gradients."""
    calls: dict[Operator, KernelCall] = {}

    def note_call(operator: Operator, args: list[Any], kwargs: dict[str, Any]) -> None:
        if operator not in wanted:
            return
        needs_gradient = [is_float(x) and x.requires_grad for x in flat([*args, *kwargs.values()])]
        with torch.no_grad():
            args = mapped(_copy, args)
            kwargs = dict(zip(kwargs, mapped(_copy, kwargs.values()), strict=True))
        arguments = enumerate(flat([*args, *kwargs.values()]))
        calls[operator] = KernelCall(operator, args, kwargs, {at: x for at, x in arguments if needs_gradient[at]})

    def note_result(operator: Operator, value: Value, result: torch.Tensor) -> None:
        def note_gradient(gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                calls[operator].incoming[operator.outputs.index(value)] = gradient.to_dense().clone()

        if operator in wanted and result.requires_grad:
            result.register_hook(note_gradient)

    replay = Replay(tape, weights, watch=note_result, before_call=note_call)
    if backward:
        replay.backward(1.0)
    return calls


class AloneInFp32(WithoutFp8):
    """Keeps a kernel from casting to fewer bits, and from waiting for other ranks, which take no part."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in torch_internals.COLLECTIVE_NAMESPACES:
            raise NoReference("it exchanges tensors with other ranks")
        kwargs = kwargs or {}
        if is_saturation(func, args, kwargs):  # it is a part of the cast, and has a check of its own
            return func(args[0], -math.inf, math.inf)
        if kwargs.get("dtype") in HALF:
            kwargs = kwargs | {"dtype": torch.float32}
        return super().__torch_dispatch__(func, types, args, kwargs)


def _copy(argument: Any) -> Any:
    return argument.clone() if is_float(argument) else argument
