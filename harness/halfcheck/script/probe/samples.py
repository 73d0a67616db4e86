"""Draws the elements of a large tensor on which an elementwise update is checked."""

import torch

from halfcheck.script.framework import Shard

SAMPLE_SIZE = 2**13  # of each weight's shard; a smaller one is checked whole


class Sample:
    """The same elements of a master, of its gradient and of its state. They are spread evenly over each shard."""

    def __init__(self, master: torch.Tensor, shards: list[Shard], seed: int) -> None:
        self._indices = None
        self.share = 1.0
        """The share of the master's elements that the sample has."""
        if master.numel() > SAMPLE_SIZE:
            generator = torch.Generator().manual_seed(seed)
            indices = torch.cat([shard.offset + _spread(shard.length, generator) for shard in shards])
            self._indices = indices[indices < master.numel()].to(master.device)
            self.share = len(self._indices) / master.numel()

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy of the sample's elements."""
        return tensor.clone() if self._indices is None else tensor.take(self._indices.to(tensor.device))


def _spread(length: int, generator: torch.Generator) -> torch.Tensor:
    """Return one index from each of as many equal runs, and the last, where a kernel's final block ends."""
    if length <= SAMPLE_SIZE:
        return torch.arange(length, device="cpu")
    within = torch.randint(length // SAMPLE_SIZE, (SAMPLE_SIZE,), generator=generator, device="cpu")
    indices = torch.arange(SAMPLE_SIZE, device="cpu") * length // SAMPLE_SIZE + within
    indices[-1] = length - 1
    return indices
