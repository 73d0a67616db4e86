"""Reads the tensors of a script, whatever their layout."""

import torch


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a tensor, dense and detached."""
    return getattr(tensor, "_local_tensor", tensor).detach().to_dense()


def same(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    if one is None or other is None:
        return one is other
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    return torch.equal(one, other) or torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)


def is_empty(gradient: torch.Tensor | None) -> bool:
    if gradient is None or not gradient.numel():
        return True
    return not any(gradient.aminmax()) if gradient.is_floating_point() else not gradient.any()  # the first is faster


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in fp32, unless it is wider than that."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def norm(tensor: torch.Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float64)).item()
