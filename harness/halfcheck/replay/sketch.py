"""A count sketch: a seeded linear map of a large tensor to a short one, which keeps norms and inner products.

An element's bucket and sign follow from its index in the whole weight, so the sketches of shards add up to that of the
weight, as those of micro-batches and of ranks do. Fingerprints are stored, so the signs come from a standard hash and
not from a generator that a release could change.
"""

import hashlib
import math
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

# A prime, so that no row or column of a matrix meets itself in a bucket. Neighbouring elements never do.
BUCKETS = 16_381
# Whatever the tensor, the standard deviation of its sketch's norm is at most 1/sqrt(2 * BUCKETS) of its own norm.
# A budget rests on the ratio of two such norms, and this is six standard deviations of that.
ERROR = 6 / math.sqrt(BUCKETS)
BLOCK = 16 * BUCKETS


class ShardSketch(NamedTuple):
    """The sketch of a weight's gradient with all but one shard set to zero, and the true norm of that shard."""

    values: torch.Tensor
    norm: float


def is_sketched(size: int) -> bool:
    return size > BUCKETS


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """Add each element, with a random sign, to one bucket. A small tensor is its own sketch."""
    return of_shard(tensor, 0, tensor.numel()) if is_sketched(tensor.numel()) else tensor


def of_shard(shard: torch.Tensor, start: int, size: int) -> torch.Tensor:
    """Return the flat sketch of a tensor of `size` elements that holds these from `start` on, and zeros elsewhere."""
    dtype = torch.promote_types(shard.dtype, torch.float32)
    if not is_sketched(size):
        return F.pad(shard.reshape(-1).to(dtype), (start, size - start - shard.numel()))
    signs = _signs(shard.device)
    # Blocks are laid on top of one another, and so are the rows of their sum, in which each column is one bucket.
    length = min(BLOCK, math.ceil((start + shard.numel()) / BUCKETS) * BUCKETS)
    sums = shard.new_zeros(length, dtype=dtype)
    for index, before, block in _blocks(shard.reshape(-1), start):
        first_sign = int.from_bytes(_stream(f"block {index}", 4)) % BLOCK + before
        sums[before : before + len(block)].addcmul_(block, signs[first_sign : first_sign + len(block)])
    return sums.view(-1, BUCKETS).sum(0)


def _blocks(elements: torch.Tensor, start: int) -> Iterator[tuple[int, int, torch.Tensor]]:
    """Yield the index of each block that a shard meets, the count of the block's earlier elements, and the shard's."""
    for index in range(start // BLOCK, math.ceil((start + len(elements)) / BLOCK)):
        first = max(index * BLOCK, start)
        yield index, first % BLOCK, elements[first - start : (index + 1) * BLOCK - start]


@lru_cache(maxsize=256)
def seeded_signs(seed: str, count: int) -> torch.Tensor:
    """Return `count` random signs on the CPU. A longer run with the same seed begins with the same ones."""
    bits = np.frombuffer(_stream(seed, count), np.uint8) & 1
    return torch.from_numpy(2 * bits.astype(np.float32) - 1)


def _stream(seed: str, count: int) -> bytes:
    return hashlib.shake_128(seed.encode()).digest(count)


@cache
def _signs(device: torch.device) -> torch.Tensor:
    return seeded_signs("long", 2 * BLOCK).to(device)
