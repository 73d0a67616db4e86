"""Moves the weights of a replay a little, to measure how far another run's gradient can be from this one's."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from halfcheck import torch_internals
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.provenance import Leaf
from halfcheck.tensors.values import wide

PERIOD = 1_000_003  # a prime, so that the noise on a large weight does not repeat along its rows


@dataclass(frozen=True)
class Shake:
    """Seeded noise on the weights. It follows a weight's name, and so is the same in all passes and on all ranks."""

    seed: int
    share: float = 0.0
    """The noise on each element in proportion to that element, as rounding gives it."""
    norms: Mapping[str, float] = field(default_factory=dict)
    """For some weights, the norm of noise that is alike on all elements, as different updates give it."""

    def of(self, leaf: Leaf, names: WeightNames) -> torch.Tensor:
        """Return the contents of a leaf, shaken."""
        return self.of_contents(leaf.contents.load(), leaf, names)

    def of_contents(self, contents: torch.Tensor, leaf: Leaf, names: WeightNames) -> torch.Tensor:
        shards = [shard for shard in leaf.shards if shard.length and shard.weight in names]
        if not (shards and contents.is_floating_point()):
            return contents
        shaken = wide(contents).clone(memory_format=torch.contiguous_format)
        for shard in shards:
            name, elements = names[shard.weight], shard.of(shaken)
            noise = _noise(elements, zlib.crc32(name.encode(), self.seed))
            if self.share:
                elements.addcmul_(elements, noise, value=self.share)
            elements.add_(noise, alpha=self.norms.get(name, 0.0) / math.sqrt(shard.shape.numel()))
        if contents.is_contiguous():
            return shaken
        return torch.empty_like(contents, dtype=shaken.dtype).copy_(shaken)


def _noise(elements: torch.Tensor, seed: int) -> torch.Tensor:
    """Draw on the CPU, so that the noise is the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    with torch_internals.disable_dispatch_modes():  # or it would be taken for a draw of the script's
        drawn = torch.randn(min(len(elements), PERIOD), dtype=elements.dtype, generator=generator, device="cpu")
    return drawn.to(elements.device).repeat(math.ceil(len(elements) / PERIOD))[: len(elements)]
