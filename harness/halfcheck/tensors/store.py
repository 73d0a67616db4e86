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
    """Holds tensors until the last of them is dropped. It is pickled by reference, so the sender has to keep it."""

    def __init__(self, path: str | None = None) -> None:
        self._file: IO[bytes] | None = open(path, "rb", buffering=0) if path else None  # noqa: SIM115

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorFile, (self._file and f"/proc/{os.getpid()}/fd/{self.descriptor}",)

    @property
    def descriptor(self) -> int:
        self._file = self._file or tempfile.TemporaryFile(prefix="halfcheck-", buffering=0)  # noqa: SIM115
        return self._file.fileno()

    def empty(self, shape: torch.Size, dtype: torch.dtype) -> "LazyTensor":
        """Return a tensor that is yet to be filled."""
        if not is_large(size := shape.numel() * dtype.itemsize):
            return torch.empty(shape, dtype=dtype, device=CPU)
        return FileTensor(self, os.lseek(self.descriptor, size, os.SEEK_CUR) - size, shape, dtype)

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
    """A tensor in a file. A slice of it reads or writes a run of its elements, counted as if flattened."""

    file: TensorFile
    offset: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device = CPU
    strides: tuple[int, ...] | None = None

    def numel(self) -> int:
        return self.shape.numel()

    def run(self, start: int, length: int) -> "FileTensor":
        """Return a run of the elements, without reading them. It loads on the CPU."""
        return FileTensor(self.file, self.offset + start * self.dtype.itemsize, torch.Size([length]), self.dtype)

    def __getitem__(self, part: slice) -> torch.Tensor:
        start, stop, _ = part.indices(self.numel())
        values = torch.empty(stop - start, dtype=self.dtype, device=CPU)
        rest, offset = raw(values), self.offset + start * self.dtype.itemsize
        while rest:  # one call moves 2 GiB at most
            if not (count := os.preadv(self.file.descriptor, [rest], offset)):
                raise NoReference("a tensor in a temporary file is incomplete")
            rest, offset = rest[count:], offset + count
        return values

    def __setitem__(self, part: slice, values: torch.Tensor) -> None:
        offset = self.offset + (part.start or 0) * self.dtype.itemsize
        try:
            for rest in (bytes_of(each.to(self.dtype)) for each in parts(values)):
                while rest:
                    count = os.pwrite(self.file.descriptor, rest, offset)
                    rest, offset = rest[count:], offset + count
        except OSError as error:
            raise NoReference(
                f"cannot write to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a folder with more room"
            ) from None


LazyTensor = torch.Tensor | FileTensor


def load(kept: LazyTensor) -> torch.Tensor:
    if not isinstance(kept, FileTensor):
        return kept
    values = kept[:].view(kept.shape).to(kept.device)
    return values.new_empty_strided(kept.shape, kept.strides).copy_(values) if kept.strides else values


def flattened(kept: LazyTensor) -> LazyTensor:
    return kept if isinstance(kept, FileTensor) else kept.reshape(-1)


def parts(kept: LazyTensor) -> Iterator[torch.Tensor]:
    """Yield all elements in order, a run at a time. Those of a small tensor come in its own shape."""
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
        """Here a tensor's shape and dtype can be had without reading it."""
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
        """Put a tensor in the very place of an earlier one of its size, which must be this spool's alone."""
        if isinstance(old := self.kept.get(name), FileTensor):
            old[:] = tensor
        else:
            self[name] = tensor
