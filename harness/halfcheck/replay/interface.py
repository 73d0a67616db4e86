"""What the judge is given about a workload. It never builds or runs one itself."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Protocol

import numpy as np
import torch

from halfcheck.judge.verdict import Layer
from halfcheck.replay.noise import Noise
from halfcheck.spec.policy import Policy
from halfcheck.spec.precision import is_finite
from halfcheck.tensors.store import TensorStore, parts

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Model:
    """A description of the workload's model."""

    weights: TensorStore
    buffers: Tensors
    dtypes: dict[str, torch.dtype]
    """The dtype in which the workload stores each weight."""
    own_buffers: Tensors
    """The buffers as the workload made them, but for those that it has since rounded itself."""
    trainable: list[str]
    owners: dict[str, str]
    """The class name of the layer that holds each weight."""
    half_layers: frozenset[str]
    """The layers that every kind of mixed precision must run in half."""
    built_in: bool
    exact: bool
    """The gradient is exact in every precision, so it has no noise budget."""
    listed_for_fp32: frozenset[str] = frozenset()
    """The weights that the model itself asks to keep in fp32. A stack may heed that or not."""
    tied: dict[str, str] = field(default_factory=dict)
    """Each further name of a weight that several layers share, with its first name."""
    unmoved: TensorStore = field(default_factory=TensorStore)
    """The workload's own weights, from a dummy step that moved the masters until the first real one."""


@dataclass(frozen=True)
class Inputs:
    """What a step starts from. Each tensor has the dtype in which the layers are to be handed it."""

    step: int
    weights: TensorStore
    buffers: Tensors
    fingerprints: list[int] | None = None
    """Those of the stack's own forward passes, if they are to be compared with the taped ones."""
    policy: Policy | None = None
    """Weigh the micro-batches as this policy does, in place of the case's own."""
    added_terms: Literal["averaged", "summed"] | None = None
    """How to count what the model adds to its cross-entropy, if not by the targets too."""


@dataclass(frozen=True)
class Expected:
    """A master after a step of the optimizer in plain PyTorch."""

    value: torch.Tensor
    allowed: float
    """How far from it, in L2, rounding can take the stack's."""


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
        limit = torch.finfo(dtype).max / 2
        return 0.0 if self.forward > limit else limit / self.backward if self.backward else math.inf


class Gradients(Protocol):
    """One step in fp32, at given weights. Asking it something changes none of its answers."""

    def run(self, noise: Noise | None = None, scale: float = 1.0, kept: range | None = None) -> Result:
        """Compute the step in fp32 or, with `noise`, as half precision might have under this loss scale.

        With `kept`, all other micro-batches of each rank count as lost.
        """


class Reference(Gradients, Protocol):
    """One step of a case."""

    def has_added_terms(self) -> bool:
        """Tell whether the model adds something to its cross-entropy."""

    def peaks(self) -> Peaks:
        """Return the largest magnitudes that the step meets."""

    def layers(self, scale: float) -> list[Layer]:
        """Return where each layer's gradients lie in the range of fp16, under this loss scale."""


class References(Protocol):
    """The source of a case's references."""

    def describe(self) -> Model:
        """Return the model as it is before training."""

    def at(self, inputs: Inputs) -> Reference:
        """Return the reference for a step that starts from these inputs."""

    def update(self, masters: TensorStore, gradients: TensorStore, lrs: list[float]) -> dict[str, Expected]:
        """Take the next step of the case's optimizer in plain PyTorch. Its state is kept from call to call."""

    def curve(self, run: int | None) -> np.ndarray:
        """Return the losses of a free run in fp32, or of the noisy run with this number."""
