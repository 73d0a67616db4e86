"""What the judge can ask of a step's replays, wherever they run. The judge never builds or runs a model itself."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch

from halfcheck.replay.noise import Noise
from halfcheck.spec.expectations import LossWeights
from halfcheck.spec.formats import format_of
from halfcheck.spec.precision import is_finite
from halfcheck.tensors.store import TensorStore, parts

Tensors = dict[str, torch.Tensor]


@dataclass
class Result:
    """The outcome of one step's forward and backward passes, over all ranks and micro-batches."""

    gradients: TensorStore
    """A parameter that got no gradient has no entry."""
    loss: float
    buffers: Tensors
    """The buffers of rank 0 after the step."""
    half_buffers: set[str]
    """The buffers that were in half precision after the taped pass."""
    dtypes: set[str]
    """The dtypes that layers returned in the taped passes."""
    kinked: bool
    """A small error can change the gradient a lot, as it can at a ReLU."""
    rerouted: bool
    """The model makes discrete choices, and the stack may have broken near ties the other way."""
    sketched: bool = False
    """Each gradient is flat, and that of a large weight is only a sketch."""

    @cached_property
    def finite(self) -> bool:
        return all(is_finite(part) for kept in self.gradients.kept.values() for part in parts(kept))

    @cached_property
    def norm(self) -> float:
        each = (part for kept in self.gradients.kept.values() for part in parts(kept))
        return math.hypot(*(torch.linalg.vector_norm(part, dtype=torch.float64) for part in each))


@dataclass
class Peaks:
    """The largest magnitudes that any framework could meet in a step."""

    forward: float
    backward: float
    """This holds for a loss scale of 1."""

    def safe_scale(self, dtype: torch.dtype) -> float:
        """Return the scale up to which nothing overflows. The last doubling is left open for rounding."""
        limit = format_of(dtype).largest / 2
        return 0.0 if self.forward > limit else limit / self.backward if self.backward else math.inf


@dataclass
class Layer:
    """How one layer's gradients sit in fp16's range."""

    name: str
    weight_flushed: float
    output_flushed: float
    headroom_bits: float | None


class Reference(Protocol):
    """The replays of one step's passes on all ranks. Asking it something changes none of its answers."""

    def run(self, noise: Noise | None = None, scale: float = 1.0, kept: range | None = None) -> Result:
        """Compute the step in fp32 or, with `noise`, as half precision might have under this loss scale.

        With `kept`, all other micro-batches of each rank count as lost.
        """

    def reweighted(self, loss_weights: LossWeights) -> "Reference":
        """Return the same step with other factors on its passes."""

    def with_added_terms(self, factor: float) -> "Reference | None":
        """Return the same step, with this factor on all that the model adds to its cross-entropy.

        Return None if the model is not known to add anything.
        """

    def peaks(self) -> Peaks:
        """Return the largest magnitudes that the step meets."""

    def unfaithful(self) -> list[str]:
        """Return the places of the passes whose replay does not give the loss that the stack had."""
