"""What the judge is given about a workload. It never builds or runs one itself."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from halfcheck.judge.reference.noise import Rounding
from halfcheck.judge.reference.ranges import Peaks
from halfcheck.judge.verdict import Layer
from halfcheck.spec.precision import is_finite
from halfcheck.trace.observer import Observation

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Model:
    """A description of the workload's model before training."""

    weights: Tensors
    buffers: Tensors
    trainable: list[str]
    owners: dict[str, str]
    """The class name of the layer that holds each weight."""
    half_layers: frozenset[str]
    """The layers that every kind of mixed precision must run in half."""
    built_in: bool
    exact: bool
    """The gradient is exact in every precision, so it has no noise budget."""


@dataclass
class Result:
    """The outcome of one step's forward and backward passes, over all ranks and micro-batches."""

    gradients: Tensors
    """A parameter that got no gradient has no entry."""
    loss: float
    buffers: Tensors
    """The buffers of rank 0 after the step."""

    @property
    def finite(self) -> bool:
        return all(map(is_finite, self.gradients.values()))


class Reference(Protocol):
    """One step in fp32, at given weights. Asking it something changes none of its answers."""

    def run(self, noise: Rounding | None = None, scale: float = 1.0, kept: range | None = None) -> Result:
        """Compute the step in fp32 or, with `noise`, as half precision might have under this loss scale.

        With `kept`, all other micro-batches of each rank count as lost.
        """

    def peaks(self) -> Peaks:
        """Return the largest magnitudes that the step meets."""

    def layers(self, scale: float) -> list[Layer]:
        """Return where each layer's gradients lie in the range of fp16, under this loss scale."""


class References(Protocol):
    """The source of a case's references."""

    def describe(self) -> Model: ...

    def at(self, step: int, weights: Tensors, buffers: Tensors, observed: Observation) -> Reference:
        """Return the reference for a step that starts from these weights and buffers."""

    def curve(self, run: int | None) -> np.ndarray:
        """Return the losses of a free run in fp32, or of the noisy run with this number."""
