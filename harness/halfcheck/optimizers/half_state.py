"""Measures how much of an update is lost where a weight or a moment is kept in half precision."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from halfcheck.spec.scenario import Optim

HALVINGS = 16  # of the learning rate
SAMPLE_SIZE = 2**13


class LostUpdate(NamedTuple):
    """The summed size of a half tensor's fp32 update, and of the part that rounds back to the old value."""

    due: float
    lost: float
    at_lower_rates: tuple[float, ...] = ()
    """The share that would be lost at half the learning rate, at a quarter, and so on."""


def of_weight(before: torch.Tensor, after_in_fp32: torch.Tensor) -> LostUpdate:
    stride = before.numel() // SAMPLE_SIZE | 1
    old = before.reshape(-1)[::stride]
    move = after_in_fp32.reshape(-1)[::stride] - old
    lower = (_sizes(old, old + move / 2**halvings) for halvings in range(1, HALVINGS + 1))
    return LostUpdate(*_sizes(before, after_in_fp32), tuple(lost / due if due else 1.0 for due, lost in lower))


def of_moments(settings: Optim, gradient: torch.Tensor, dtype: torch.dtype) -> Iterator[tuple[str, float]]:
    """Yield each moment with the share of its update that it will lose, once it has settled on gradients of this size.

    The first steps do not show that, since a moment begins at zero.
    """
    size = gradient.reshape(-1).abs().float().cpu()
    earlier, now = size * torch.randn(2, len(size), generator=torch.Generator().manual_seed(0), device="cpu")
    if settings.kind == "sgd":
        decay = settings.momentum
        moments = {"momentum_buffer": (earlier / math.sqrt(1 - decay**2), decay, now)} if 0 < decay < 1 else {}
    else:
        first, second = settings.betas
        moments = {
            "exp_avg": (earlier * math.sqrt((1 - first) / (1 + first)), first, (1 - first) * now),
            "exp_avg_sq": (size**2, second, (1 - second) * now**2),
        }
    for key, (settled, decay, added) in moments.items():
        old = settled.to(dtype)
        due, lost = _sizes(old, decay * old.float() + added)
        if due:
            yield key, lost / due


def _sizes(before: torch.Tensor, after_in_fp32: torch.Tensor) -> tuple[float, float]:
    sizes = (after_in_fp32 - before).abs()
    lost = after_in_fp32.to(before.dtype) == before
    return sizes.sum().item(), sizes[lost].sum().item()
