"""Cuts a long tape into segments, so that a replay holds the activations of only one of them at a time.

The replay builds its whole graph once. When a segment's forward pass ends, what it has saved for the backward pass is
dropped. When the backward pass first asks for some of that, the segment runs again from its inputs.
"""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from halfcheck.errors import NoReference
from halfcheck.replay import operators
from halfcheck.replay.weights import Recipe
from halfcheck.tape.tape import Operator, Tape, Value
from halfcheck.tensors import room

# A tape whose results take fewer bytes is replayed in one piece, which saves a second forward pass.
WHOLE_BYTES = 2**28


@dataclass
class Segment:
    """Consecutive operators of a tape."""

    operators: list[Operator] = field(default_factory=list)
    size: int = 0
    """The bytes of its results in fp32, without views and without what only rearranges a weight."""
    input_size: int = 0
    """The bytes of the earlier results that are still in use when it begins."""
    fragile: frozenset[Value] = frozenset()
    """Those of them whose memory may yet be written to."""


def size_of(value: Value) -> int:
    """Return the bytes that a replay needs for a value."""
    return math.prod(value.shape) * max(4, value.dtype.itemsize)


def split(tape: Tape) -> list[Segment]:
    """Cut a tape so that the inputs of all segments together take about as much memory as one segment does."""
    created = list(_new_results(tape))
    total = sum(size_of(value) for values in created for value in values)
    talks = tape.is_joint or any(getattr(each.function, "communicates", False) for each in tape.operators)
    if total <= WHOLE_BYTES or talks:
        return [Segment(tape.operators, total)]
    last_writes = {value.memory: at for at, each in enumerate(tape.operators) for value in _may_write(each)}
    sizes = {value.memory: size_of(value) for values in created for value in values}
    uses = tape.uses.copy()
    alive = set(tape.data)
    segments = [Segment(fragile=frozenset(value for value in alive if value.memory in last_writes))]
    for at, operator in enumerate(tape.operators):
        size, so_far = sum(map(size_of, created[at])), segments[-1].size
        kept = sum(sizes.get(memory, 0) for memory in {value.memory for value in alive})
        if so_far > 2 * kept and (so_far + size) ** 2 >= total * kept:
            fragile = frozenset(value for value in alive if last_writes.get(value.memory, -1) >= at)
            # Copies of two views would no longer see each other's writes.
            if all(count == 1 for count in Counter(value.memory for value in fragile).values()):
                segments.append(Segment(input_size=kept, fragile=fragile))
        segments[-1].operators.append(operator)
        segments[-1].size += size
        uses.subtract(operator.inputs)
        alive = {value for value in (*alive, *operator.inputs, *operator.outputs) if value and uses[value]}
    return segments


def overwritten_later(tape: Tape) -> set[Operator]:
    """Return the operators of which an input or a result is written to afterwards."""
    written: set[int] = set()
    found = set()
    for operator in reversed(tape.operators):
        if any(value and value.memory in written for value in (*operator.inputs, *operator.outputs)):
            found.add(operator)
        written.update(value.memory for value in operator.written)
    return found


def least_memory(tape: Tape) -> tuple[int, int]:
    """Return a low estimate of the bytes that a replay needs: for activations, and for one weight's gradient."""
    parts = split(tape)
    largest = max((size_of(value) for values in _new_results(tape) for value in values), default=0)
    # Autograd saves some of a segment's results, at least a third in common models. An operator's backward pass
    # holds the gradients of its result and of its input.
    in_segment = max(max(part.size for part in parts) // 3, 2 * largest)
    return sum(part.input_size for part in parts) + in_segment, max(map(size_of, tape.weights), default=0)


def _new_results(tape: Tape) -> Iterator[list[Value]]:
    """Yield, for each operator, the results that take memory of their own until the backward pass."""
    weights = set(tape.weights)
    for operator in tape.operators:
        results = [value for value in operator.outputs if value]
        if operator.inputs and weights.issuperset(operator.inputs) and _only_rearranges(operator):
            weights.update(results)
        memories = {value.memory for value in operator.inputs}
        yield [value for value in results if value not in weights and value.memory not in memories]


def _only_rearranges(operator: Operator) -> bool:
    traits = operators.traits_of(operator.function)
    return not (traits.rounds or traits.rounds_gradient)


def _may_write(operator: Operator) -> list[Value]:
    """Return the inputs that an operator may change. A foreign kernel can do so without saying."""
    return operator.inputs if operators.is_opaque(operator.function) else operator.written


@dataclass(eq=False)
class _Saved:
    """One tensor that an operator has saved. It lives as long as the node of the graph that needs it."""

    recipe: Recipe | None
    shape: torch.Size
    restore: Callable[[], None]

    def __call__(self) -> torch.Tensor:
        if self.recipe is None:
            self.restore()
        if self.recipe is None or (tensor := self.recipe()).shape != self.shape:
            raise NoReference("a part of the forward pass saved other tensors when the replay ran it again")
        return tensor


class SavedTensors:
    """What the operators of one segment save for the backward pass."""

    def __init__(self, run_again: Callable[[], Iterator[list[Recipe]]]) -> None:
        """`run_again` runs the segment once more, and yields what each of its operators saves."""
        self._run_again: Callable[[], Iterator[list[Recipe]]] | None = run_again
        self._by_operator: list[list[weakref.ref[_Saved]]] = []

    def begin_operator(self) -> None:
        self._by_operator.append([])

    def add(self, tensor: torch.Tensor, recipe: Recipe) -> Recipe:
        """Return what the graph is to keep in place of a tensor, which `recipe` gives."""
        saved = _Saved(recipe, tensor.shape, self._restore)
        self._by_operator[-1].append(weakref.ref(saved))
        return saved

    def drop(self) -> None:
        for references in self._by_operator:
            for reference in references:
                if saved := reference():
                    saved.recipe = None
        room.return_freed_memory()

    def _restore(self) -> None:
        run_again, self._run_again = self._run_again, None  # the segment's inputs go with it
        if run_again is None:
            return
        room.return_freed_memory()
        for recipes, references in zip(run_again(), self._by_operator, strict=True):
            # From the end, since a kernel that has no fp32 form may have begun in fp32 the first time.
            for recipe, reference in zip(reversed(recipes), reversed(references), strict=False):
                if saved := reference():
                    saved.recipe = recipe
