"""Keeps what a weight held when a forward pass read it, and copies a large one only for as long as it has to."""

import torch

from halfcheck.errors import NoReference
from halfcheck.spec.precision import HALF
from halfcheck.tensors import room, store
from halfcheck.tensors.store import LazyTensor
from halfcheck.tensors.values import digest, same


class Contents:
    """A plain copy of a leaf's values. The subclasses keep large leaves in less memory."""

    def __init__(self, tensor: torch.Tensor, values: LazyTensor) -> None:
        self.dtype, self.device = tensor.dtype, tensor.device
        self._values: LazyTensor | None = values

    @property
    def checksum(self) -> int:
        return digest(self.load())

    @property
    def copied_bytes(self) -> int:
        """The memory that a copy of a large leaf takes on its device."""
        return 0

    def load(self) -> torch.Tensor:
        """Return the values as they were read. If operators read only their cast to half, it may be that cast."""
        if self._values is None:
            raise NoReference(
                "a backward pass needs a large weight as it was before an earlier step, which halfcheck has not kept"
            )
        return store.load(self._values)

    def is_still_in(self, tensor: torch.Tensor) -> bool:
        """Tell whether an operator that read the leaf now would find these contents."""
        return same(self._values, tensor.detach())

    def note_read(self, cast: torch.dtype | None) -> None:
        """Note that an operator reads the leaf. `cast` is the dtype to which it casts it, if that is all it does."""

    def verify(self) -> None:
        """Notice if the values have been changed by a write that nobody saw."""

    def secure(self, whole: bool = False) -> None:
        """Make the values safe from a write to the leaf. Unless `whole`, only the bits that were read are kept."""

    def release(self) -> None:
        """Let go of a large copy that no replay will need."""


class BorrowedContents(Contents):
    """The memory of a large leaf itself, until that is about to change. A checksum shows any write that was missed."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._borrowed: torch.Tensor | None = tensor.detach()
        super().__init__(tensor, self._borrowed)
        self._shape, self._checksum = tensor.shape, digest(tensor)
        self._casts: set[torch.dtype | None] = set()
        self._was_overwritten = False

    @property
    def checksum(self) -> int:
        return self._checksum

    @property
    def copied_bytes(self) -> int:
        return 0 if self._values is None or self._borrowed is not None else self.load().nbytes

    def load(self) -> torch.Tensor:
        if self._was_overwritten:
            raise NoReference(
                "a large weight was changed or freed, out of torch's sight, between a forward pass and its step"
            )
        return super().load()

    def is_still_in(self, tensor: torch.Tensor) -> bool:
        if self._borrowed is not None and not tensor.detach().is_set_to(self._borrowed):
            self.verify()  # the leaf has been given other memory, and the old one stays as it is
            return not self._was_overwritten and same(self._borrowed, tensor.detach())
        has_all_bits = self._values is not None and self._values.dtype == self.dtype == tensor.dtype
        is_unchanged = has_all_bits and tensor.shape == self._shape and digest(tensor) == self._checksum
        if not is_unchanged and self._borrowed is not None:
            self._give_up()
        return is_unchanged

    def note_read(self, cast: torch.dtype | None) -> None:
        self._casts.add(cast if cast in HALF else None)

    def verify(self) -> None:
        if self._borrowed is None:
            return
        if not self._borrowed.untyped_storage().nbytes() or digest(self._borrowed) != self._checksum:
            self._give_up()

    def secure(self, whole: bool = False) -> None:
        self.verify()
        if self._borrowed is not None:
            only_cast = next(iter(self._casts)) if len(self._casts) == 1 and not whole else None
            with room.needed_for("a copy of the weights from before their update"):
                self._values = self._borrowed.to(only_cast or self.dtype, copy=True)
            self._borrowed = None

    def release(self) -> None:
        if self._borrowed is None:
            self._values = None

    def _give_up(self) -> None:
        self._was_overwritten, self._borrowed, self._values = True, None, None
