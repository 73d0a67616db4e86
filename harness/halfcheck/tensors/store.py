"""Keeps large tensors in temporary files, so that work on a model needs memory for one tensor at a time.

The files have no names, so nothing is left behind however a process ends. Small tensors stay in memory.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass, replace
from typing import IO, Any

import torch

from halfcheck.errors import NoReference

SMALL = 2**18  # bytes
PART = 2**20  # elements at a time, where a tensor need not be whole
CPU = torch.device("cpu")
# Another process opens a file without a name through this folder, which only Linux has.
SHAREABLE = os.path.isdir("/proc/self/fd")


def is_large(size: int) -> bool:
    """Tell whether a tensor of this many bytes goes to a file."""
    return size > SMALL and SHAREABLE


def raw(tensor: torch.Tensor) -> memoryview:
    """Return the memory of a new contiguous tensor. Never give it a stack's own, which could then not be freed."""
    return tensor.view(-1).view(torch.uint8).numpy().data


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return a copy of a tensor's elements, in order."""
    return raw(tensor.detach().to(CPU, copy=True, memory_format=torch.contiguous_format))


class TensorFile:
    """A temporary file of tensors, which is deleted when the last of them is dropped.

    Pickling sends only a reference to the file, so the sender must keep it until the receiver has opened it.
    """

    def __init__(self, path: str | None = None) -> None:
        self._file: IO[bytes] | None = open(path, "rb", buffering=0) if path else None  # noqa: SIM115

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    def __reduce__(self) -> tuple[Any, ...]:
        path = f"/proc/{os.getpid()}/fd/{self.descriptor}" if self._file else None
        return TensorFile, (path,)

    @property
    def descriptor(self) -> int:
        if self._file is None:
            try:
                self._file = tempfile.TemporaryFile(prefix="halfcheck-", buffering=0)  # noqa: SIM115
            except OSError as error:
                raise _no_room(error) from None
        return self._file.fileno()

    def empty(self, shape: torch.Size, dtype: torch.dtype) -> "LazyTensor":
        """Return a tensor that is yet to be filled."""
        size = shape.numel() * dtype.itemsize
        if not is_large(size):
            return torch.empty(shape, dtype=dtype, device=CPU)
        end = os.lseek(self.descriptor, size, os.SEEK_CUR)
        return FileTensor(self, end - size, shape, dtype)

    def copy(self, tensor: torch.Tensor) -> "LazyTensor":
        """Return a copy, which loads on the tensor's device and in its layout."""
        if tensor.layout != torch.strided or not is_large(tensor.nbytes):
            return tensor.detach().clone()
        stored = self.empty(tensor.shape, tensor.dtype)
        assert isinstance(stored, FileTensor)
        stored[:] = tensor
        strides = None if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        return replace(stored, device=tensor.device, strides=strides)


@dataclass(frozen=True, eq=False)
class FileTensor:
    """A tensor in a file. Slicing reads or writes consecutive elements, indexed as if the tensor were flattened."""

    file: TensorFile
    offset: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device = CPU
    strides: tuple[int, ...] | None = None

    def numel(self) -> int:
        return self.shape.numel()

    def __getitem__(self, part: slice) -> torch.Tensor:
        start, stop, _ = part.indices(self.numel())
        # As bytes, since the trial of a kernel has every operator that asks for half precision return fp32.
        values = torch.empty((stop - start) * self.dtype.itemsize, dtype=torch.uint8, device=CPU).view(self.dtype)
        rest = raw(values)
        offset = self.offset + start * self.dtype.itemsize
        while rest:  # one call moves 2 GiB at most
            count = os.preadv(self.file.descriptor, [rest], offset)
            if not count:
                raise NoReference("a tensor in a temporary file is incomplete")
            rest = rest[count:]
            offset += count
        return values

    def __setitem__(self, part: slice, values: torch.Tensor) -> None:
        offset = self.offset + (part.start or 0) * self.dtype.itemsize
        try:
            for chunk in parts(values):
                rest = bytes_of(chunk.to(self.dtype))
                while rest:
                    count = os.pwrite(self.file.descriptor, rest, offset)
                    rest = rest[count:]
                    offset += count
        except OSError as error:
            raise _no_room(error) from None


def _no_room(error: OSError) -> NoReference:
    folder = tempfile.tempdir or "the temporary folder"
    return NoReference(f"cannot write to {folder}: {error.strerror}. Set TMPDIR to a folder with more room")


LazyTensor = torch.Tensor | FileTensor


def load(kept: LazyTensor) -> torch.Tensor:
    """Return the tensor in memory, on its device and in its layout."""
    if not isinstance(kept, FileTensor):
        return kept
    values = kept[:].view(kept.shape).to(kept.device)
    return values.new_empty_strided(kept.shape, kept.strides).copy_(values) if kept.strides else values


def flattened(kept: LazyTensor) -> LazyTensor:
    return kept if isinstance(kept, FileTensor) else kept.reshape(-1)


def parts(kept: LazyTensor) -> Iterator[torch.Tensor]:
    """Yield all elements in order, in flat chunks. A small tensor comes as one chunk, in its own shape."""
    if not isinstance(kept, FileTensor) and kept.numel() <= PART:
        yield kept
        return
    flat = flattened(kept)
    yield from (flat[start : start + PART] for start in range(0, kept.numel(), PART))


def equal(one: LazyTensor, other: LazyTensor) -> bool:
    if not (isinstance(one, FileTensor) or isinstance(other, FileTensor)):
        return torch.equal(one, other)
    pairs = zip(parts(one), parts(other), strict=True)
    return one.shape == other.shape and all(torch.equal(x.reshape(-1), y.reshape(-1)) for x, y in pairs)


def is_zero(kept: LazyTensor) -> bool:
    return not any(part.any() for part in parts(kept))


class TensorStore(MutableMapping[str, torch.Tensor]):
    """Tensors by name, on the CPU. A large one is written out when it is put in, and read each time it is taken."""

    def __init__(self, kept: Mapping[str, LazyTensor] | None = None) -> None:
        self.kept: dict[str, LazyTensor] = dict(kept or {})
        """The tensors as they are stored, which gives their shapes and dtypes without reading them."""
        self.file = TensorFile()

    def __getitem__(self, name: str) -> torch.Tensor:
        return load(self.kept[name])

    def __setitem__(self, name: str, tensor: torch.Tensor) -> None:
        self.kept[name] = self.file.copy(tensor.cpu()) if is_large(tensor.nbytes) else tensor.cpu()

    def __delitem__(self, name: str) -> None:
        del self.kept[name]

    def __contains__(self, name: object) -> bool:
        return name in self.kept

    def __iter__(self) -> Iterator[str]:
        return iter(self.kept)

    def __len__(self) -> int:
        return len(self.kept)

    def __or__(self, other: "TensorStore") -> "TensorStore":
        return TensorStore(self.kept | other.kept)

    def overwrite(self, name: str, tensor: torch.Tensor) -> None:
        """Write a tensor over the earlier one of this name and size, which no other store may share."""
        if isinstance(old := self.kept.get(name), FileTensor):
            old[:] = tensor
        else:
            self[name] = tensor
