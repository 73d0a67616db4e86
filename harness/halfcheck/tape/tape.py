"""A tape: the operators of one forward pass that depend on a weight, each with the dtypes that it produced.

Everything else is a constant on the tape: data, masks, rotary angles, random draws and discrete choices.
"""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from halfcheck.errors import NoReference
from halfcheck.tape.sites import Site
from halfcheck.tensors import store
from halfcheck.tensors.store import LazyTensor


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """Stands for a weight, or for a tensor that an operator on the tape returned."""

    dtype: torch.dtype
    memory: int
    """Values with the same number here are views of one another."""
    shape: tuple[int, ...] = ()


_memories = itertools.count(-1, -1)  # no recorder gives a negative number


def new_value(dtype: torch.dtype, shape: tuple[int, ...] = ()) -> Value:
    """Return a value with memory of its own, for an operator that is added to a tape afterwards."""
    return Value(dtype, next(_memories), shape)


class Layout(NamedTuple):
    """Where the elements of a view lie in its memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, view: torch.Tensor) -> "Layout":
        return cls(view.shape, view.stride(), int(view.storage_offset()))


@dataclass(eq=False)
class Constant:
    """Stands for a large tensor that needs no gradient. The operator read `value`, or a view of its cast."""

    value: LazyTensor
    cast: torch.dtype | None = None
    layout: Layout | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.cast or self.value.dtype

    def load(self, convert: Callable[[torch.Tensor], torch.Tensor] = lambda x: x) -> torch.Tensor:
        """Return the tensor as the operator read it, after an elementwise conversion."""
        stored = store.load(self.value)
        if not stored.untyped_storage().nbytes():
            raise NoReference("a frozen weight was freed between the forward pass and the step")
        values = convert(stored.to(self.dtype))
        if self.layout is None:
            return values
        shape, strides, offset = self.layout
        return values.as_strided(shape, strides, values.storage_offset() + offset)


@dataclass(eq=False, slots=True)
class Operator:
    """One call on a tape. In its arguments, a `Value` stands for each taped tensor."""

    function: Any
    """One of torch's operators, or a custom autograd function."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value | None]
    """There is one entry for each result. It is None for a result that is not a float tensor."""
    differentiable: bool
    """The operator ran with gradients enabled."""
    written: list[Value] = field(default_factory=list)
    """The inputs that the operator changed in place."""
    kept: dict[int, LazyTensor] = field(default_factory=dict)
    """The results that were drawn or chosen, by position, which a replay must not draw or choose anew.

    For a ReLU, it is the mask of the elements that passed, for an RReLU the slopes, and for a jump its result.
    """
    random_state: dict[str, Any] | None = None
    """The state of torch's generators before the call, if the kernel drew numbers that it did not return."""
    site: Site | None = None
    """A script's operators have it until the judge has asked where they round."""
    original: "Operator | None" = None
    """On a tape whose dtypes have been rewritten, the call as it was taped."""
    number: int = field(default_factory=itertools.count().__next__)
    """A later call has a higher number, so the operators of several tapes can be put in order."""

    def kept_at(self, position: int) -> torch.Tensor:
        return store.load(self.kept[position])


@dataclass
class Tape:
    """The operators that lead from the weights to one loss, in the order in which they ran."""

    operators: list[Operator]
    weights: dict[Value, str]
    data: dict[Value, torch.Tensor]
    """The tensors of the batch, if the pass was taped as a function of them too."""
    loss: Value
    hooks: dict[Value, list[Callable[..., Any]]]
    """The gradient hooks that the model registered."""
    buffers: dict[str, Value | torch.Tensor]
    """The buffers after the pass."""
    layers: dict[str, list[Value]]
    """What each layer with weights returned."""
    fingerprint: int
    """A pass with the same `Observation.fingerprints` entry computed the same values."""
    chooses: bool
    """Something discrete depended on a weight, as routing by top-k does."""
    reentrant: bool
    """The pass used reentrant activation checkpointing."""
    threads: int = field(default_factory=torch.get_num_threads)
    confirmed: bool = True
    """The stack's own pass computed the very same values, and so met every kink and tie in the same way."""
    tf32: frozenset[str] = frozenset()
    """The kinds of operator that were allowed to read fp32 operands as TF32."""
    fp8: Collection[torch.dtype] = ()
    """The fp8 dtypes that the pass may have cast to, inside custom functions and in its backward pass too."""
    rounds_fp8: bool = True
    """A replay that rounds also does so at the casts to fp8."""
    in_fp8_layers: dict[Operator, str] = field(default_factory=dict)
    """The operators of the layers that a stack multiplies in fp8, although this pass did not, each with its layer."""
    is_joint: bool = False
    """The tape talks to other ranks. It may write to what autograd has saved, as the code of custom functions may."""

    @property
    def holds_for_any_data(self) -> bool:
        """Nothing on the tape was drawn, chosen or derived from the batch, so other `data` can be put in."""
        arguments = flat(x for operator in self.operators for x in (*operator.args, *operator.kwargs.values()))
        kept = any(operator.kept or operator.random_state for operator in self.operators)
        return not (self.chooses or self.buffers or kept or any(map(torch.is_tensor, arguments)))

    def with_data(self, tensors: Iterable[torch.Tensor]) -> "Tape":
        tape = copy.copy(self)
        tape.data = dict(zip(self.data, tensors, strict=True))
        return tape

    @cached_property
    def uses(self) -> Counter[Value]:
        """How often each value is read."""
        results = [self.loss, *(value for value in self.buffers.values() if isinstance(value, Value))]
        return Counter([*results, *(value for operator in self.operators for value in operator.inputs)])


# The recorder calls the next two functions for every operator. Torch's pytree functions would do the same job, but
# take 4 to 12 times as long on an operator's arguments.


def mapped(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Apply a function to each argument, and to the items of those that are lists or tuples."""
    return [type(item)(map(function, item)) if type(item) in (list, tuple) else function(item) for item in items]


def flat(items: Iterable[Any]) -> Iterator[Any]:
    """Yield each item, and in place of a list or a tuple its own items."""
    for item in items:
        if isinstance(item, list | tuple):
            yield from item
        else:
            yield item


def needed(operators: list[Operator], results: Iterable[Value]) -> list[Operator]:
    """Return the operators on which these results depend, directly or through memory that they write."""
    values = set(results)
    memory = {value.memory for value in values}
    kept = []
    for operator in reversed(operators):
        if not values.isdisjoint(operator.outputs) or any(value.memory in memory for value in operator.written):
            kept.append(operator)
            values.update(operator.inputs)
            memory.update(value.memory for value in operator.inputs)
    return kept[::-1]
