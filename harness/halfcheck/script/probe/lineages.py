"""Remembers how the tensors that depend on no trained weight were computed, from their first rounding on.

To the judge, positions, angles and masks are constants. To tell what their rounding costs, `lineage_tape.py` puts
their operators on a tape too. Nothing is copied here: a lineage borrows the tensors that it starts from, and is checked
against its real result before it is used.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from halfcheck import torch_internals
from halfcheck.script.probe import sites
from halfcheck.spec.precision import HALF
from halfcheck.tape.schemas import name_of_operator, schema_of
from halfcheck.tape.sites import Site
from halfcheck.tape.tape import Layout, flat, mapped

# The elements of the largest tensor that a lineage keeps alive. While a model is set up, larger ones are its weights.
LARGEST_ROOT, LARGEST_IN_SETUP = 2**26, 2**20


@dataclass(frozen=True, eq=False)
class Call:
    """One operator. In its arguments, a `View` stands for each tensor that has a lineage."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site
    results: list[tuple[torch.dtype, Layout] | None]


@dataclass(frozen=True, eq=False)
class Written:
    """What one result of a call has left in a storage."""

    call: Call
    index: int
    size: int
    """The elements of the storage."""
    earlier: "Written | torch.Tensor | None"
    """What the storage held before, if the call wrote to it in place."""


@dataclass(frozen=True)
class View:
    """A tensor with a lineage."""

    storage: Written
    layout: Layout


class Lineages:
    """Is shown the operators that read nothing which is taped."""

    def __init__(self) -> None:
        self.is_in_setup = True
        self.of_constants: WeakIdKeyDictionary = WeakIdKeyDictionary()
        """The `View` behind each constant of a tape that has one."""
        self._storages: weakref.WeakKeyDictionary[Any, Written] = weakref.WeakKeyDictionary()

    @contextmanager
    def converting(self) -> Iterator[None]:
        """Take the casts in this context for those of a whole model, whose weights are not to be kept."""
        was_in_setup, self.is_in_setup = self.is_in_setup, True
        try:
            yield
        finally:
            self.is_in_setup = was_in_setup

    def note_constant(self, tensor: torch.Tensor, constant: Any) -> None:
        if view := self._view(tensor):
            self.of_constants[constant] = view

    def run(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> Any:
        """Call an operator, and give its results a lineage if they are in half or come from one."""
        schema = schema_of(func)
        if func.is_view or not schema.reads_values or func.namespace != "aten":
            return func(*args, **kwargs)
        has_lineage = any(map(self._view, tensors))
        can_follow = not schema.draws and all(map(self._can_borrow, tensors))
        if not schema.written:
            result = func(*args, **kwargs)
            outputs = list(flat([result]))
            is_half = any(getattr(x, "dtype", None) in HALF for x in outputs) and "empty" not in name_of_operator(func)
            if can_follow and (has_lineage or is_half):
                self._note(self._call(func, args, kwargs, outputs), outputs, None)
            return result
        target = args[0] if args else None
        if not (has_lineage and torch.is_tensor(target) and target.layout == torch.strided):
            return func(*args, **kwargs)
        earlier = self._contents(target) if can_follow and schema.written == ((0, "self"),) else None
        call = self._call(func, (None, *args[1:]), kwargs, [target])
        result = func(*args, **kwargs)
        self._storages.pop(target.untyped_storage(), None)
        if earlier is not None:
            self._note(call, [target], earlier)
        return result

    def _view(self, tensor: Any) -> View | None:
        if not (torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.layout == torch.strided):
            return None
        written = self._storages.get(tensor.untyped_storage())
        result = written.call.results[written.index] if written else None
        return View(written, Layout.of(tensor)) if written and result and result[0] == tensor.dtype else None

    def _can_borrow(self, tensor: torch.Tensor) -> bool:
        if tensor.requires_grad or tensor.layout != torch.strided or tensor.is_complex():
            return False
        if isinstance(torch_internals.base_of(tensor), nn.Parameter):
            return not self.is_in_setup
        return tensor.numel() <= (LARGEST_IN_SETUP if self.is_in_setup else LARGEST_ROOT) or bool(self._view(tensor))

    def _contents(self, target: torch.Tensor) -> Written | torch.Tensor | None:
        """Return what a storage holds before a write. A weight, or anything as large, is written to without a trace."""
        if view := self._view(target):
            return view.storage
        whole = target.new_empty(0).set_(target.untyped_storage())
        is_weight = isinstance(torch_internals.base_of(target), nn.Parameter)
        return None if is_weight or whole.numel() > LARGEST_IN_SETUP else whole.clone()

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], outputs: list[Any]) -> Call:
        def encode(x: Any) -> Any:
            return (self._view(x) or x.detach()) if torch.is_tensor(x) else x

        results = [(x.dtype, Layout.of(x)) if _is_dense_float(x) else None for x in outputs]
        named = dict(zip(kwargs, mapped(encode, kwargs.values()), strict=True))
        return Call(func, tuple(mapped(encode, args)), named, sites.current(), results)

    def _note(self, call: Call, outputs: list[Any], earlier: Written | torch.Tensor | None) -> None:
        for index, output in enumerate(outputs):
            if call.results[index]:
                storage = output.untyped_storage()
                self._storages[storage] = Written(call, index, storage.nbytes() // output.itemsize, earlier)


def _is_dense_float(x: Any) -> bool:
    return (
        torch.is_tensor(x) and x.is_floating_point() and x.layout == torch.strided and x.numel() > 0 and not x.is_meta
    )
