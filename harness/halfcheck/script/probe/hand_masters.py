"""Finds the half weights behind an fp32 master that a script keeps by hand."""

from typing import Any

import torch
import torch.nn.functional as F

from halfcheck.tensors.values import local, same


def half_weights_behind(master: Any, half_weights: list[Any]) -> list[torch.Tensor]:
    """Return the half weight that is a master's rounded value, or several if it is a flat buffer."""
    copies = [weight for weight in half_weights if same(local(master).to(weight.dtype), local(weight))]
    if copies:
        return [_likeliest(copies, master.grad)]
    return _laid_end_to_end(master, half_weights) if master.dim() == 1 else []


def _laid_end_to_end(master: Any, weights: list[Any]) -> list[torch.Tensor]:
    """Return the weights whose values fill a flat master, in their order there, or none if some part is not theirs."""
    found: dict[torch.Tensor, None] = {}
    rest, gradient = local(master), local(master.grad)
    while rest.numel():
        unused = (weight for weight in weights if weight.numel() and weight not in found)
        fitting = [
            weight for weight in unused if same(rest[: weight.numel()].to(weight.dtype), local(weight).flatten())
        ]
        if not fitting:
            return []
        weight = _likeliest(fitting, gradient)
        found[weight] = None
        rest, gradient = rest[weight.numel() :], gradient[weight.numel() :]
    return list(found)


def _likeliest(weights: list[Any], gradient: Any) -> torch.Tensor:
    """Of weights with equal values, return the one whose gradient is most like the start of the master's."""

    def similarity(weight: Any) -> float:
        own = local(weight.grad).double().flatten()
        return float(F.cosine_similarity(own, local(gradient).flatten()[: len(own)].double(), dim=0))

    return max(weights, key=similarity)
