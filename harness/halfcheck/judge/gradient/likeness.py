"""Rough comparisons of two gradients. They choose what to test or to say, and never decide a verdict by themselves."""

import math
from collections.abc import Iterable

import torch

from halfcheck.tensors.values import inner, norm

# A factor that is a ratio of two counts of ranks is told from the next one, and from rounding, at this distance.
ROUGHLY = 0.1


def ratio(gradient: torch.Tensor, other: torch.Tensor) -> float:
    """Return the multiple of `other` that is nearest to a gradient."""
    return inner(gradient, other) / (inner(other, other) or math.nan)


def are_close(gradient: torch.Tensor, other: torch.Tensor, share: float) -> bool:
    return gradient.shape == other.shape and norm(gradient - other) <= share * norm(other)


def multiple(gradient: torch.Tensor, other: torch.Tensor, share: float = ROUGHLY) -> float | None:
    """Return the factor between two gradients, or None if one is no multiple of the other."""
    if gradient.shape != other.shape:
        return None
    factor = ratio(gradient, other)
    return factor if factor and are_close(gradient, factor * other, share) else None


def is_ratio_of(factor: float, counts: Iterable[int], share: float = ROUGHLY) -> bool:
    """Tell whether a factor is one of these counts over another, or over 1, or the inverse."""
    counts = [1, *counts]
    return any(math.isclose(factor, above / below, rel_tol=share) for above in counts for below in counts)
