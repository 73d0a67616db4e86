"""Counts the elements of tensors by their power of two, from which follows what fp16 would lose under any scale."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch

from halfcheck.replay.ranges import MASK
from halfcheck.spec.formats import FP16

LOWEST, HIGHEST = -100, 60  # the exponents that are told apart
SAMPLE_SIZE = 2**16  # elements of each tensor; its largest is found among all of them
MIDDLES = 2.0 ** (np.arange(LOWEST, HIGHEST + 1) - 0.5)  # a typical magnitude for each exponent


@dataclass
class Magnitudes:
    """The elements of some tensors that are neither zero nor a mask."""

    largest: float = 0.0
    counts: np.ndarray = field(default_factory=lambda: np.zeros(len(MIDDLES)))
    """How many lie from half of each power of two up to that power."""

    def add(self, tensor: torch.Tensor | None) -> None:
        if tensor is None or not tensor.numel() or tensor.is_sparse or not tensor.is_floating_point():
            return
        sizes = tensor.detach().abs().reshape(-1)
        sizes.masked_fill_(~(sizes < MASK), 0)
        self.largest = max(self.largest, sizes.max().item())
        stride = max(1, len(sizes) // SAMPLE_SIZE) | 1  # odd, so that it does not stay in one column
        sample = sizes[::stride].float().cpu()
        exponents = torch.frexp(sample[sample > 0]).exponent.clamp(LOWEST, HIGHEST) - LOWEST
        self.counts += stride * torch.bincount(exponents, minlength=len(MIDDLES)).numpy()

    def merge(self, other: "Magnitudes") -> None:
        self.largest = max(self.largest, other.largest)
        self.counts = self.counts + other.counts

    def headroom(self, scale: float = 1.0) -> float | None:
        """Return how often the largest element, times this scale, could double within fp16."""
        return math.log2(FP16.largest / (self.largest * scale)) if self.largest else None

    def flushed(self, scale: float = 1.0) -> float:
        """Return the share of the elements that become zero in fp16."""
        return float(self.counts[MIDDLES * scale < FP16.flushed_below].sum() / max(self.counts.sum(), 1))

    def underflow_error(self, scale: float = 1.0) -> float:
        """Return the share of the norm that is lost to zeros and to the coarse steps of subnormal numbers."""
        sizes = MIDDLES * scale
        errors = np.where(sizes < FP16.smallest_normal, np.minimum(sizes, FP16.flushed_below), 0)
        return math.sqrt(self.counts @ errors**2 / (self.counts @ sizes**2 or 1))

    def quantile(self, share: float) -> float:
        """Return a magnitude below which this share of the elements lies."""
        total = self.counts.sum()
        return float(MIDDLES[np.searchsorted(self.counts.cumsum(), share * total)]) if total else 0.0
