"""Keeps what a weight held when a forward pass read it, and copies a large one only for as long as it has to."""

import torch

from halfcheck.errors import NoReference
from halfcheck.spec.precision import HALF
from halfcheck.tensors import room, store
from halfcheck.tensors.store import LazyTensor
from halfcheck.tensors.values import digest, same


class Contents:
    """A copy of a leaf's values."""

    def __init__(self, tensor: torch.Tensor, values: LazyTensor) -> None:
        self.dtype, self.device = tensor.dtype, tensor.device
        self._values: LazyTensor | None = values

    @property
    def values(self) -> LazyTensor:
        """The values as they were read. If operators read only their cast to half precision, it may be that cast."""
        if self._values is None:
            raise NoReference(
                "a backward pass needs a large weight as it was before an earlier step, which halfcheck has not kept"
            )
        return self._values

    @property
    def is_whole(self) -> bool:
        """`values` still has all the bits of the leaf."""
        return self._values is not None and self._values.dtype == self.dtype

    @property
    def checksum(self) -> int:
        return digest(self.values)

    def is_still_in(self, tensor: torch.Tensor) -> bool:
        return same(self._values, tensor.detach())

    def note_read(self, cast: torch.dtype | None) -> None:
        """Note that an operator reads the leaf. `cast` is the dtype to which it casts it, if that is all it does."""

    def secure(self, whole: bool = False) -> None:
        """Make the values safe from a write to the leaf. Unless `whole`, only the bits that were read are kept."""

    def release(self) -> None:
        """Let go of a large copy that no replay will need."""


class BorrowedContents(Contents):
    """The memory of a large leaf itself, until that is about to change. A checksum shows any write that was missed."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor, tensor.detach())
        self._checksum = digest(tensor)
        self._casts: set[torch.dtype | None] = set()
        self._is_borrowed = True
        self._was_missed = False

    @property
    def values(self) -> LazyTensor:
        if self._was_missed:
            raise NoReference(
                "a large weight was changed or freed, out of torch's sight, between a forward pass and its step"
            )
        return super().values

    @property
    def is_whole(self) -> bool:
        return super().is_whole and not self._was_missed

    @property
    def checksum(self) -> int:
        return self._checksum

    def is_still_in(self, tensor: torch.Tensor) -> bool:
        if not (self.is_whole and isinstance(self._values, torch.Tensor)):
            return False
        if self._is_borrowed and not tensor.detach().is_set_to(self._values):
            self.secure()  # the leaf has been given other memory, so nobody would tell of a write to this
            return self.is_still_in(tensor)
        is_unchanged = (tensor.shape, tensor.dtype) == (self._values.shape, self.dtype)
        is_unchanged = is_unchanged and digest(tensor) == self._checksum
        self._was_missed = self._is_borrowed and not is_unchanged
        return is_unchanged

    @property
    def copied_bytes(self) -> int:
        return 0 if self._is_borrowed or self._values is None else store.load(self._values).nbytes

    def note_read(self, cast: torch.dtype | None) -> None:
        self._casts.add(cast if cast in HALF else None)

    def verify(self) -> None:
        """Notice if borrowed memory no longer holds what was read."""
        if self._is_borrowed and self.is_whole:
            values = store.load(self.values)
            self._was_missed = not values.untyped_storage().nbytes() or digest(values) != self._checksum

    def secure(self, whole: bool = False) -> None:
        self.verify()
        if self._is_borrowed and self.is_whole:
            only_cast = next(iter(self._casts)) if len(self._casts) == 1 and not whole else None
            with room.needed_for("a copy of the weights from before their update"):
                self._values = store.load(self.values).to(only_cast or self.dtype, copy=True)
        self._is_borrowed = False

    def release(self) -> None:
        if not self._is_borrowed:
            self._values = None
