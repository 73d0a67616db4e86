"""The suite's description of a workload's model, and of what one of its steps starts from."""

from dataclasses import dataclass, field

import torch

from halfcheck.replay.interface import Tensors
from halfcheck.tensors.store import TensorStore


@dataclass(frozen=True)
class ModelInfo:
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
    fp8_layers: frozenset[str] = frozenset()
    """The layers that the policy says multiply in fp8."""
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
