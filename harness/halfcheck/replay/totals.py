"""Adds up the gradients of a step's passes, one tensor at a time."""

import torch

from halfcheck.replay import sketch
from halfcheck.replay.noise import Noise, Rounding
from halfcheck.tensors.store import TensorStore


class Totals:
    """With noise, each share and each sum is rounded: nobody says in which dtype a stack accumulates and reduces."""

    def __init__(self, noise: Noise | None = None, precision: torch.dtype = torch.float32) -> None:
        self._rounding, self._precision = noise and Rounding(noise.named("totals"), precision), precision
        self._sketched = bool(noise and noise.sketched)
        self._sums = TensorStore()

    def add(self, name: str, share: torch.Tensor) -> None:
        share = self._rounded(share)
        self._accumulate(name, sketch.sketch(share) if self._sketched else share)

    def add_sketch(self, name: str, shard: torch.Tensor, start: int, size: int) -> None:
        """Add the sketch of a share that covers the elements from `start` on, of a weight with `size` of them."""
        if self._precision == torch.float16:
            self._accumulate(name, sketch.of_shard(self._rounded(shard), start, size))
        else:  # where nothing underflows, rounding the sketch gives an error of the same size for far less work
            self._accumulate(name, self._rounded(sketch.of_shard(shard, start, size)))

    def over(self, divisor: float = 1.0) -> TensorStore:
        """Return the sums, each divided by this number. Nothing may be added afterwards."""
        if divisor != 1:
            for name in self._sums:
                self._sums.overwrite(name, self._sums[name] / divisor)
        return self._sums

    def _accumulate(self, name: str, share: torch.Tensor) -> None:
        if name in self._sums:
            share = self._sums[name] + share.cpu()
            if self._rounding:  # on one grid, a large sum swallows small shares again and again, as it really does
                share = self._rounding.round(share, self._precision, self._rounding.grid_of(name))
        self._sums.overwrite(name, share)

    def _rounded(self, x: torch.Tensor) -> torch.Tensor:
        return self._rounding.round(x, self._precision) if self._rounding else x
