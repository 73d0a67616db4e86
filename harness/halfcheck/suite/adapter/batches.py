"""Lets every framework reach the tensors of a user's batch, whatever container they are in."""

import copy
from collections.abc import Callable, MutableMapping, MutableSequence
from types import ModuleType
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from halfcheck.torch_internals import tree_leaves, tree_map

TENSORS, REBUILD = "halfcheck_tensors", "halfcheck_rebuild"


def pack(batch: Any) -> Any:
    """Return the batch as a plain dict if it hides tensors from frameworks, which look only in dicts and tuples."""
    tensors: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        tensors.append(tensor)
        return tensor

    def rebuild(new: list[torch.Tensor]) -> Any:
        rest = iter(new)
        return _with_tensors(batch, lambda _: next(rest))

    _with_tensors(batch, note)
    in_view = [*map(id, tensors)] == [id(leaf) for leaf in tree_leaves(batch) if torch.is_tensor(leaf)]
    return batch if in_view else {TENSORS: tensors, REBUILD: rebuild}


def unpack(batch: Any) -> Any:
    """Return the batch in the containers that it came in, with its tensors as they are now."""
    return batch[REBUILD](batch[TENSORS]) if isinstance(batch, dict) and REBUILD in batch else batch


def _with_tensors(batch: Any, change: Callable[[torch.Tensor], torch.Tensor], around: tuple[int, ...] = ()) -> Any:
    """Return a copy with each tensor changed. `around` has the containers that it lies in, which it may refer to."""

    def visit(leaf: Any) -> Any:
        def inner(value: Any) -> Any:
            return _with_tensors(value, change, (*around, id(leaf)))

        if torch.is_tensor(leaf):
            return change(leaf)
        if isinstance(leaf, PackedSequence):  # its batch sizes have to stay on the CPU
            return PackedSequence(inner(leaf.data), leaf.batch_sizes, *inner(leaf[2:]))
        if id(leaf) in around or callable(leaf) or isinstance(leaf, ModuleType):
            return leaf
        return _refilled(leaf, inner)

    return tree_map(visit, batch, is_leaf=lambda node: isinstance(node, PackedSequence))


def _refilled(container: Any, inner: Callable[[Any], Any]) -> Any:
    if isinstance(container, MutableMapping | MutableSequence):
        filled = copy.copy(container)
        keys = list(container) if isinstance(container, MutableMapping) else range(len(container))
        for key in keys:
            filled[key] = inner(container[key])
        return filled
    names = [*getattr(container, "__dict__", ()), *getattr(container, "__dataclass_fields__", ())]
    fields = {name: getattr(container, name) for name in names}
    if not any(torch.is_tensor(leaf) or isinstance(leaf, MutableMapping) for leaf in tree_leaves(fields)):
        return container
    filled = copy.copy(container)
    for name, value in fields.items():
        object.__setattr__(filled, name, inner(value))  # it may be a frozen dataclass
    return filled
