"""Counts the memory of the tensors that operators create. It works on the meta device, where they take none."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakMemory(TorchDispatchMode):
    """`most` is the largest number of bytes that the results of operators in this context have taken at once."""

    def __init__(self):
        super().__init__()
        self.now = self.most = 0
        self._seen = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self._seen.update(_storages((args, kwargs)))
        result = func(*args, **kwargs or {})
        for storage in _storages(result):
            if storage not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.now += size
        self.most = max(self.most, self.now)


def _storages(tree):
    return [x.untyped_storage() for x in tree_leaves(tree) if torch.is_tensor(x)]
