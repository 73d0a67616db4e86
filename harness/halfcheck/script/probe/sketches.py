"""Keeps what is needed of a gradient in 64 KiB for each weight, however large that is."""

import math
from dataclasses import dataclass, replace

import torch

from halfcheck.replay import noise, sketch
from halfcheck.replay.sketch import ShardSketch
from halfcheck.script.framework import Shard
from halfcheck.spec.precision import is_finite, roundoff
from halfcheck.tensors import values


@dataclass(frozen=True, eq=False)
class GradientSketch:
    """The sketches of all shards in one tensor's gradient. They add, scale and compare as the gradients do."""

    parts: list[ShardSketch]
    """There is one for each shard that has elements, and a last one for whatever lies behind the shards."""
    dtype: torch.dtype

    @classmethod
    def of(cls, gradient: torch.Tensor, shards: list[Shard]) -> "GradientSketch":
        elements = gradient.real.reshape(-1)
        end = max((shard.offset + shard.length for shard in shards if shard.length), default=0)
        rest = Shard.whole(None, elements[end:].shape, end)
        parts = [_of_shard(shard.of(elements), shard) for shard in (*shards, rest) if shard.length]
        return cls(parts, gradient.dtype)

    @property
    def norm(self) -> float:
        return math.hypot(*(part.norm for part in self.parts))

    @property
    def is_finite(self) -> bool:
        return all(is_finite(part.values) for part in self.parts)

    @property
    def checksum(self) -> int:
        return hash(tuple(values.digest(part.values) for part in self.parts))

    def times(self, factor: float) -> "GradientSketch":
        if factor == 1:
            return self
        return replace(self, parts=[ShardSketch(part.values * factor, part.norm * abs(factor)) for part in self.parts])

    def plus(self, other: "GradientSketch | None", factor: float = 1.0) -> "GradientSketch":
        """Return the sketch of this gradient plus a multiple of another. Its norms are only those of its sketches."""
        if other is None:
            return self
        sums = (own.values + factor * part.values for own, part in zip(self.parts, other.parts, strict=True))
        return replace(self, parts=[ShardSketch(each, values.norm(each)) for each in sums])

    def inner(self, other: "GradientSketch") -> float:
        return sum(values.inner(own.values, part.values) for own, part in zip(self.parts, other.parts, strict=True))

    def is_laid_out_like(self, other: "GradientSketch") -> bool:
        return [part.values.shape for part in self.parts] == [part.values.shape for part in other.parts]

    def is_sum_of(self, one: "GradientSketch", other: "GradientSketch") -> bool:
        """Tell whether this gradient is what adding those two gives in its dtype."""
        total = one.plus(other)
        if not (self.is_finite and total.is_finite):
            return self.is_finite == total.is_finite
        # The sum has been rounded once, and the sketches have added up many terms in fp32.
        rounding = roundoff(self.dtype) + noise.unit(torch.float32)
        return self.plus(total, -1).norm <= 2 * rounding * (one.norm + other.norm)


def same(one: GradientSketch | None, other: GradientSketch | None) -> bool:
    """Tell whether two gradients are equal. A NaN equals a NaN."""
    if one is None or other is None or one is other:
        return one is other
    if one.dtype != other.dtype or not one.is_laid_out_like(other):
        return False
    return all(values.same(own.values, part.values) for own, part in zip(one.parts, other.parts, strict=True))


def is_empty(gradient: GradientSketch | None) -> bool:
    """Tell whether a gradient is None, has no elements, or is all zeros."""
    return gradient is None or gradient.norm == 0


def _of_shard(elements: torch.Tensor, shard: Shard) -> ShardSketch:
    return ShardSketch(sketch.of_shard(*shard.laid_out(elements), shard.shape.numel()).cpu(), values.norm(elements))
