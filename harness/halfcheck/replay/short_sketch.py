"""Shortens a sketch to the few numbers that a fingerprint stores, from which the tensor cannot be recovered.

Stored fingerprints depend on these maps and on those of `sketch.py`, so changing either takes a new fingerprint format.
"""

import math

import torch
import torch.nn.functional as F

from halfcheck.replay import sketch

MOST_BUCKETS = 32
FEWEST_IN_A_BUCKET = 4  # elements
DEVIATIONS = 5  # a distance between short sketches overstates the true one by more than this about once in a million


def buckets_for(size: int) -> int:
    return max(1, min(MOST_BUCKETS, size // FEWEST_IN_A_BUCKET))


def shorten(long: torch.Tensor) -> torch.Tensor:
    """Return the short sketch, in fp64, of the tensor whose sketch is `long`. Short sketches add as tensors do."""
    buckets = buckets_for(len(long))
    signed = long.double().cpu() * sketch.seeded_signs("short", sketch.BUCKETS)[: len(long)]
    return F.pad(signed, (0, -len(long) % buckets)).view(-1, buckets).sum(0)


def stretch(size: int) -> float:
    """Return by how many times a short sketch's norm can exceed that of its tensor, which has `size` elements."""
    buckets = buckets_for(size)
    return min(math.sqrt(math.ceil(size / buckets)), 1 + DEVIATIONS / math.sqrt(2 * buckets))
