"""A count sketch: a seeded linear map of a large tensor to a short one, which keeps norms and inner products."""

import math
import random
from functools import cache

import torch
import torch.nn.functional as F

# A prime, so that no row or column of a matrix meets itself in a bucket. Neighbouring elements never do.
BUCKETS = 65_521
# Whatever the tensor, the standard deviation of its sketch's norm is at most 1/sqrt(2 * BUCKETS) of its own norm.
# A budget rests on the ratio of two such norms, and this is six standard deviations of that.
ERROR = 6 / math.sqrt(BUCKETS)
BLOCK = 16 * BUCKETS


def is_sketched(size: int) -> bool:
    return size > BUCKETS


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """Add each element, with a random sign, to one bucket. A small tensor is its own sketch."""
    if not is_sketched(tensor.numel()):
        return tensor
    signs, sums = _signs(tensor.device), tensor.new_zeros(BUCKETS, dtype=torch.float32)
    for index, block in enumerate(tensor.reshape(-1).split(BLOCK)):
        start = random.Random(index).randrange(BLOCK)
        signed = block * signs[start : start + len(block)]
        sums += F.pad(signed, (0, -len(block) % BUCKETS)).view(-1, BUCKETS).sum(0)
    return sums


@cache
def _signs(device: torch.device) -> torch.Tensor:
    bits = torch.randint(2, (2 * BLOCK,), generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.int8)
    return (2 * bits - 1).to(device, torch.float32)
