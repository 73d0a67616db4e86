"""Compares, measures and checksums tensors, whether they are in memory, in a file, sparse or sharded."""

import math
import zlib
from typing import Any

import torch

from halfcheck.tensors import store
from halfcheck.tensors.store import FileTensor, LazyTensor
from halfcheck.torch_internals import is_dtensor, is_pending, local_tensor, tree_leaves

WORDS = {1: torch.int8, 2: torch.int16}  # the integers as which a checksum reads elements of fewer than 4 bytes
ROW = 256  # elements whose squares fp32 can add up with next to no error
FOLD = 1023  # it is odd, so that the same change to a bit of every element shows in each row's sum


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a tensor, dense and detached."""
    return own_part(tensor).detach().to_dense()


def own_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return the plain tensor that this rank has, once any collective that fills it has ended."""
    part: Any = local_tensor(tensor)
    return part.wait() if is_pending(part) else part


def local_gradient(weight: Any, gradient: Any = None) -> torch.Tensor:
    """Return the part of a weight's gradient, by default its `.grad`, that belongs to this rank's part of the weight.

    DTensor may leave a gradient in another layout, such as a sum that is yet to be taken. Reading that takes a
    collective, as it does for the optimizer.
    """
    gradient = weight.grad if gradient is None else gradient
    if is_laid_out_otherwise(weight, gradient):
        gradient = gradient.detach().redistribute(placements=weight.placements)
    return local(gradient)


def is_laid_out_otherwise(weight: Any, gradient: Any) -> bool:
    return is_dtensor(weight) and is_dtensor(gradient) and gradient.placements != weight.placements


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
    """Return the Euclidean norm, without overflow or underflow."""
    return math.hypot(*map(_norm_of_part, store.parts(kept)))


def _norm_of_part(part: torch.Tensor) -> float:
    if store.is_large(part.nbytes) and not part.numel() % ROW:  # fp32 is several times as fast
        rows = torch.linalg.vector_norm(wide(part).reshape(-1, ROW), dim=1)
        if 1e-12 < (quick := torch.linalg.vector_norm(rows, dtype=torch.float64).item()) < math.inf:
            return quick
    return torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, torch.float64)).item()


def inner(one: LazyTensor, other: LazyTensor) -> float:
    """Return the inner product of two tensors of one size, computed in fp64."""
    pairs = zip(store.parts(one), store.parts(other), strict=True)
    return sum(x.real.double().reshape(-1).cpu().dot(y.real.double().reshape(-1).cpu()).item() for x, y in pairs)


def digest(tensor: store.LazyTensor) -> int:
    """Return a checksum of the values, in which -0 equals 0: gathering by summation loses that sign."""
    folded = torch.cat([_folded(part.detach() + 0) for part in store.parts(tensor)])
    return zlib.crc32(store.raw(folded.cpu()))


def _folded(part: torch.Tensor) -> torch.Tensor:
    """Lay the bits of a large tensor out as a matrix of integers, and return the sums of its rows and columns."""
    words = part.reshape(-1).contiguous().view(WORDS.get(part.itemsize, torch.int32))
    rows = len(words) // FOLD
    if rows < 16:
        return words
    matrix = words[: rows * FOLD].view(rows, FOLD)
    return torch.cat([matrix.sum(0, dtype=words.dtype), matrix.sum(1, dtype=words.dtype), words[rows * FOLD :]])


def floats(output: Any) -> list[torch.Tensor]:
    """Return the float tensors in whatever a layer returned."""
    leaves = [output] if isinstance(output, torch.Tensor) else tree_leaves(output)
    return [x for x in leaves if isinstance(x, torch.Tensor) and x.is_floating_point()]


def total(tensor: torch.Tensor) -> torch.Tensor:
    """Return the sum of the values, which is finite exactly if all of them are."""
    # Detached, since activation checkpointing counts the tensors that operators save for the backward pass.
    return tensor.detach().sum(dtype=torch.float64)
