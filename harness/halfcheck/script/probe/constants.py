"""Keeps the large tensors that a script's tapes read and that need no gradient, above all its frozen weights."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from halfcheck.tape.tape import Constant
from halfcheck.tensors.store import TensorFile
from halfcheck.tensors.values import same

SAMPLED = 64  # elements that tell one tensor from another, before all are compared


class Constants:
    """A frozen weight is not copied unless the script writes to it. Any other tensor is copied once, to a file."""

    def __init__(self, is_transient: Callable[[torch.Tensor], bool]) -> None:
        self.file = TensorFile()
        self.borrowed: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Constant]] = weakref.WeakKeyDictionary()
        """The constants that live in each storage of the script."""
        self._is_transient = is_transient
        self._copies: weakref.WeakValueDictionary[Any, Constant] = weakref.WeakValueDictionary()

    def keep(self, tensor: torch.Tensor) -> Constant:
        weight = tensor if tensor._base is None else tensor._base
        frozen = isinstance(weight, nn.Parameter) and not weight.requires_grad and weight.grad is None
        if frozen and not self._is_transient(weight):
            constant = Constant(tensor.detach())
            self.borrowed.setdefault(tensor.untyped_storage(), weakref.WeakSet()).add(constant)
            return constant
        # A frozen weight that is gathered or cast anew for each pass has the same values each time.
        sample = tensor[(slice(0, 1),) * (tensor.dim() - 1)].reshape(-1)[:SAMPLED]
        key = tensor.shape, tensor.stride(), tensor.dtype, *sample.tolist()
        if not ((known := self._copies.get(key)) and same(known.value, tensor)):
            known = self._copies[key] = Constant(self.file.copy(tensor))
        return known

    def before_writing(self, tensors: Iterable[Any]) -> None:
        for tensor in (x for x in tensors if isinstance(x, torch.Tensor) and x.layout == torch.strided):
            for constant in self.borrowed.pop(tensor.untyped_storage(), ()):
                assert isinstance(constant.value, torch.Tensor)
                constant.value = self.file.copy(constant.value)
