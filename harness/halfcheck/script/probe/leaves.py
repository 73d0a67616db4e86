"""Makes the leaves that a script's tapes start from, and decides when a large one is copied and when that is dropped.

A large weight is replayed from its own memory. It is copied, on its device, just before an optimizer changes it, when
the script's activations are free. The copy is dropped once the step has been judged. `gathered.py` has the
weights that a framework shards.
"""

import weakref
from collections.abc import Collection, Iterable
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.script.probe.contents import BorrowedContents, Contents
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.gathered import GatheredContents, Slices
from halfcheck.script.probe.provenance import Leaf
from halfcheck.script.probe.rounding_watch import is_profiling
from halfcheck.script.probe.shards import Weight
from halfcheck.tape.recorder import aten
from halfcheck.tape.tape import Operator, Value, flat, needed
from halfcheck.tensors import store
from halfcheck.tensors.store import TensorFile


class LeafKeeper:
    """Knows each large leaf that a tape or a pass still holds."""

    def __init__(self, frameworks: Frameworks) -> None:
        self._frameworks = frameworks
        self.slices = Slices()
        self._large: weakref.WeakSet[Leaf] = weakref.WeakSet()
        self._by_storage: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Contents]] = weakref.WeakKeyDictionary()

    @property
    def has_borrowed(self) -> bool:
        """Some leaves lie in the script's own memory, so `before_writing` has to be called."""
        return bool(self._by_storage)

    @property
    def copied_bytes(self) -> int:
        """The memory that copies of large leaves take on the script's devices."""
        return sum(leaf.contents.copied_bytes for leaf in self._large)

    def keep(self, tensor: torch.Tensor, steps_before: int, file: TensorFile) -> Leaf:
        """Return a leaf with the values that a tensor has now."""
        shards = self._frameworks.shards(tensor)
        own = torch_internals.unwrapped(tensor)
        is_large = own.layout == torch.strided and store.is_large(own.nbytes)
        is_whole_weight = shards[0].weight is tensor
        is_gathered = not is_whole_weight or (own is tensor and self._frameworks.is_transient(tensor))
        contents: Contents
        if is_large and not is_gathered:
            contents = BorrowedContents(own)
            self._by_storage.setdefault(own.untyped_storage(), weakref.WeakSet()).add(contents)
        elif is_large and GatheredContents.can_hold(tensor, shards[0].weight):
            contents = GatheredContents(tensor, self.slices)
        else:
            contents = Contents(own, file.copy(own))
        leaf = Leaf(tensor, contents, shards, steps_before)
        if is_large:
            self._large.add(leaf)
        return leaf

    def before_writing(self, tensors: Iterable[torch.Tensor]) -> None:
        """Copy the leaves that lie in the memory of these tensors, which an operator is about to change."""
        for tensor in tensors:
            for contents in self._by_storage.pop(tensor.untyped_storage(), ()):
                contents.secure(whole=True)

    def before_update(self, weights: Collection[Weight]) -> None:
        """Copy the leaves of weights that an optimizer is about to change, perhaps with a kernel that is not seen."""
        for leaf in self._large:
            if leaf.tensor in weights:
                leaf.contents.secure(whole=is_profiling())  # a profile asks what the casts cost

    def before_replay(self) -> None:
        for leaf in self._large:
            leaf.contents.verify()

    def release_all_but(self, kept: Collection[Leaf]) -> None:
        for leaf in self._large:
            if leaf not in kept:
                leaf.contents.release()


def values_ahead(operators: list[Operator], alive: Iterable[Value], spent: Collection[Operator]) -> set[Value]:
    """Return the values that a later backward pass from a living tensor could need.

    No gradient can flow through a `spent` operator again, so a sum of old losses keeps no weights. Autocast's cached
    cast of a weight can be used anew, though, and so can any result that was detached.
    """
    values, detached = set(alive), []
    for operator in reversed(operators):
        if values.isdisjoint(operator.outputs) or (operator in spent and len(operator.inputs) > 1):
            continue
        values.update(operator.inputs)
        if operator.function is aten.detach.default:
            detached += operator.inputs
    return values.union(flat(operator.inputs for operator in needed(operators, detached)))
