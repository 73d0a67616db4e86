"""Keeps the large tensors that a script's tapes read and that need no gradient, above all its frozen weights."""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from halfcheck import torch_internals
from halfcheck.tape.tape import Constant, Layout
from halfcheck.tensors import store
from halfcheck.tensors.store import TensorFile
from halfcheck.tensors.values import same

SAMPLE_SIZE = 64  # elements that tell one tensor from another, before all are compared
PACKED = (torch.uint8, torch.int8, torch.int32)


class Constants:
    """Borrows a frozen weight's memory until the script writes to it, and copies any other tensor to a file once."""

    def __init__(self, is_transient: Callable[[torch.Tensor], bool]) -> None:
        self.file = TensorFile()
        self._is_transient = is_transient
        self._borrowed: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Constant]] = weakref.WeakKeyDictionary()
        self._casts: weakref.WeakKeyDictionary[Any, Constant] = weakref.WeakKeyDictionary()  # by the result's storage
        self._copies: weakref.WeakValueDictionary[Any, Constant] = weakref.WeakValueDictionary()

    @property
    def has_borrowed(self) -> bool:
        """Some constants lie in the script's own memory, so `before_writing` has to be called."""
        return bool(self._borrowed or self._casts)

    def keep(self, tensor: torch.Tensor) -> Constant | None:
        """Return a constant that will always have a tensor's present values, or None if a clone of it will do."""
        if tensor.layout != torch.strided or not store.is_large(tensor.nbytes):
            return None
        if self._is_frozen(tensor):
            return self._lend(Constant(tensor.detach()))
        if cast := self._casts.get(tensor.untyped_storage()):
            return self._lend(replace(cast, layout=Layout.of(tensor)))
        if not tensor.is_floating_point():
            return None
        if 0 not in tensor.stride():
            return self._copy(tensor.detach())
        # An attention mask may be expanded to all heads.
        unexpanded = tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())].contiguous()
        return self._copy(unexpanded, Layout(tensor.shape, unexpanded.expand_as(tensor).stride(), 0))

    def note_cast(self, source: torch.Tensor, result: torch.Tensor) -> None:
        """Note a cast that is not taped. If it is that of a frozen weight, a replay can make it again."""
        is_large = source.layout == torch.strided and store.is_large(result.nbytes)
        if not (is_large and source.is_floating_point() and self._is_frozen(source)):
            return
        if source.is_contiguous() and result.is_contiguous() and source.device == result.device:
            self._casts[result.untyped_storage()] = self._lend(Constant(source.detach(), cast=result.dtype))

    def before_writing(self, tensors: Iterable[torch.Tensor]) -> None:
        """Copy the constants that lie in the memory of these tensors, which an operator is about to change."""
        for tensor in tensors:
            self._casts.pop(tensor.untyped_storage(), None)
            for constant in self._borrowed.pop(tensor.untyped_storage(), ()):
                constant.value = self.file.copy(store.load(constant.value))

    def _is_frozen(self, tensor: torch.Tensor) -> bool:
        weight = torch_internals.base_of(tensor)
        if not isinstance(weight, nn.Parameter):  # some libraries keep quantized weights in buffers
            return weight.dtype in PACKED and weight.dim() > 1
        return not weight.requires_grad and weight.grad is None and not self._is_transient(weight)

    def _lend(self, constant: Constant) -> Constant:
        if isinstance(constant.value, torch.Tensor):
            self._borrowed.setdefault(constant.value.untyped_storage(), weakref.WeakSet()).add(constant)
        return constant

    def _copy(self, tensor: torch.Tensor, layout: Layout | None = None) -> Constant:
        # A mask is read by each layer, and a frozen weight that is gathered anew has the same values in each pass.
        first_row = tensor[(slice(0, 1),) * (tensor.dim() - 1)].reshape(-1)
        key = (tensor.shape, tensor.stride(), tensor.dtype, layout, *first_row[:SAMPLE_SIZE].tolist())
        known = self._copies.get(key)
        if known is None or not same(known.value, tensor):
            known = Constant(self.file.copy(tensor), layout=layout)
            self._copies[key] = known
        return known
