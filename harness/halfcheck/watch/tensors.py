"""Reads the tensors of a script, whatever their layout, and the copies that are kept of them."""

import math

import torch

from halfcheck.trace import spool
from halfcheck.trace.spool import Kept, Stored


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a tensor, dense and detached."""
    return getattr(tensor, "_local_tensor", tensor).detach().to_dense()


def same(one: Kept | None, other: Kept | None) -> bool:
    if one is None or other is None or one is other:
        return one is other
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    if isinstance(one, Stored) or isinstance(other, Stored):
        pairs = zip(spool.parts(one), spool.parts(other), strict=True)
        return all(same(x.reshape(-1).cpu(), y.reshape(-1).cpu()) for x, y in pairs)
    return torch.equal(one, other) or torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)


def is_empty(gradient: Kept | None) -> bool:
    if gradient is None or not gradient.numel():
        return True
    # The first way is faster.
    return not any(any(x.aminmax()) if x.is_floating_point() else x.any() for x in spool.parts(gradient))


def wide(kept: Kept) -> torch.Tensor:
    """Return the tensor in fp32, unless it is wider than that."""
    return spool.load(kept).to(torch.promote_types(kept.dtype, torch.float32))


def norm(kept: Kept) -> float:
    dtype = torch.promote_types(kept.dtype, torch.float64)
    return math.hypot(*(torch.linalg.vector_norm(part, dtype=dtype).item() for part in spool.parts(kept)))
