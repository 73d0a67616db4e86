"""Compares, measures and checksums tensors, whether they are in memory, in a file, sparse or sharded."""

import math
import zlib
from typing import Any

import torch

from halfcheck.tensors import store
from halfcheck.tensors.store import FileTensor, LazyTensor
from halfcheck.torch_internals import local_tensor, tree_leaves


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a tensor, dense and detached."""
    return local_tensor(tensor).detach().to_dense()


def same(one: LazyTensor | None, other: LazyTensor | None) -> bool:
    """Tell whether two tensors have the same shape, dtype, device and values. A NaN equals a NaN."""
    if one is None or other is None or one is other:
        return one is other
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    if isinstance(one, FileTensor) or isinstance(other, FileTensor):
        pairs = zip(store.parts(one), store.parts(other), strict=True)
        return all(same(x.reshape(-1).cpu(), y.reshape(-1).cpu()) for x, y in pairs)
    return torch.equal(one, other) or torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)


def is_empty(gradient: LazyTensor | None) -> bool:
    """Tell whether a gradient is None, has no elements, or is all zeros."""
    if gradient is None or not gradient.numel():
        return True
    return not any(_has_nonzero(part) for part in store.parts(gradient))


def _has_nonzero(tensor: torch.Tensor) -> bool:
    if tensor.is_floating_point():
        return any(tensor.aminmax())  # faster than Tensor.any
    return bool(tensor.any())


def wide(kept: LazyTensor) -> torch.Tensor:
    """Return the tensor in fp32, unless it is wider than that."""
    return store.load(kept).to(torch.promote_types(kept.dtype, torch.float32))


def norm(kept: LazyTensor) -> float:
    """Return the Euclidean norm, computed in fp64."""
    dtype = torch.promote_types(kept.dtype, torch.float64)
    return math.hypot(*(torch.linalg.vector_norm(part, dtype=dtype).item() for part in store.parts(kept)))


def inner(one: LazyTensor, other: LazyTensor) -> float:
    """Return the inner product of two tensors of one size, computed in fp64."""
    pairs = zip(store.parts(one), store.parts(other), strict=True)
    return sum(x.real.double().reshape(-1).cpu().dot(y.real.double().reshape(-1).cpu()).item() for x, y in pairs)


def digest(tensor: store.LazyTensor) -> int:
    """Return a checksum of the values, in which -0 equals 0: gathering by summation loses that sign."""
    checksum = 0
    for part in store.parts(tensor):
        checksum = zlib.crc32(store.raw((part.detach() + 0).cpu().contiguous()), checksum)
    return checksum


def floats(output: Any) -> list[torch.Tensor]:
    """Return the float tensors in whatever a layer returned."""
    leaves = [output] if isinstance(output, torch.Tensor) else tree_leaves(output)
    return [x for x in leaves if isinstance(x, torch.Tensor) and x.is_floating_point()]


def total(tensor: torch.Tensor) -> torch.Tensor:
    """Return the sum of the values, which is finite exactly if all of them are."""
    # Detached, since activation checkpointing counts the tensors that operators save for the backward pass.
    return tensor.detach().sum(dtype=torch.float64)
