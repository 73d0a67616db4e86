"""Keeps the large tensors that a script's tapes read and that need no gradient, above all its frozen weights."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from halfcheck import torch_internals
from halfcheck.tape.tape import Constant
from halfcheck.tensors.store import TensorFile
from halfcheck.tensors.values import same

SAMPLE_SIZE = 64  # elements that tell one tensor from another, before all are compared


class Constants:
    """Borrows a frozen weight's memory until the script writes to it, and copies any other tensor to a file once."""

    def __init__(self, is_transient: Callable[[torch.Tensor], bool]) -> None:
        self.file = TensorFile()
        self._is_transient = is_transient
        self._borrowed: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Constant]] = weakref.WeakKeyDictionary()
        self._copies: weakref.WeakValueDictionary[Any, Constant] = weakref.WeakValueDictionary()

    @property
    def has_borrowed(self) -> bool:
        """Some constants lie in the script's own memory, so `before_writing` has to be called."""
        return bool(self._borrowed)

    def keep(self, tensor: torch.Tensor) -> Constant:
        """Return a constant that will always have the values which this tensor has now."""
        weight = torch_internals.base_of(tensor)
        is_frozen = isinstance(weight, nn.Parameter) and not weight.requires_grad and weight.grad is None
        if is_frozen and not self._is_transient(weight):
            constant = Constant(tensor.detach())
            self._borrowed.setdefault(tensor.untyped_storage(), weakref.WeakSet()).add(constant)
            return constant
        # A frozen weight that is gathered or cast anew for each pass has the same values each time.
        first_row = tensor[(slice(0, 1),) * (tensor.dim() - 1)].reshape(-1)
        key = (tensor.shape, tensor.stride(), tensor.dtype, *first_row[:SAMPLE_SIZE].tolist())
        known = self._copies.get(key)
        if known is None or not same(known.value, tensor):
            known = Constant(self.file.copy(tensor))
            self._copies[key] = known
        return known

    def before_writing(self, tensors: Iterable[torch.Tensor]) -> None:
        """Copy the constants that lie in the memory of these tensors, which an operator is about to change."""
        for tensor in tensors:
            if tensor.layout != torch.strided:
                continue
            for constant in self._borrowed.pop(tensor.untyped_storage(), ()):
                assert isinstance(constant.value, torch.Tensor)
                constant.value = self.file.copy(constant.value)
