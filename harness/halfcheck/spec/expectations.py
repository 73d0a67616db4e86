"""What was promised for one step. The suite takes it from a policy and a scenario, and a script from its frameworks."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from halfcheck.spec.scaler import ScalerModel

LossWeights = list[list[float]]  # the factor on each backward pass, by rank and pass; the ranks are then averaged
LossCurves = Callable[[int | None], np.ndarray]  # the losses of a run in fp32 (None), or of the noisy run of a number


@dataclass(frozen=True, kw_only=True)
class DeclaredDtypes:
    """The dtypes that a policy declares, by their short names."""

    masters: str
    created: str
    """The dtype of the weights as they leave the framework's init context."""
    working: dict[str, list[str]]
    """The dtypes in which the layers may be handed each weight, the usual one first."""
    stored: dict[str, str]
    """The dtype in which the model itself stores each weight."""
    fp32_weights: frozenset[str] = frozenset()
    """The weights of layers that are exempt from half precision."""
    half_layers: frozenset[str] = frozenset()
    """The layers that every kind of mixed precision must run in half."""
    fp8_layers: frozenset[str] = frozenset()
    """The layers that must multiply in fp8."""


@dataclass(frozen=True, kw_only=True)
class DeclaredSchedule:
    """The learning rates that a scenario asks for."""

    base_rates: list[float]
    factors: tuple[float, ...] = ()
    """The factors on the rates, by the scheduler's position. The last one holds from there on."""
    steps_per_rank: bool = False
    """One optimizer step advances the scheduler once for each rank."""
    holds_on_skip: bool = True

    def rates_at(self, position: int) -> list[float]:
        factor = self.factors[min(position, len(self.factors) - 1)] if self.factors else 1.0
        return [rate * factor for rate in self.base_rates]


@dataclass(frozen=True, kw_only=True)
class DeclaredResume:
    """How a run that loads a checkpoint is to go on."""

    saved_after: int
    bitwise: bool = True
    """The resumed run repeats the one that never stopped, bit for bit."""
    weights_only: bool = False


@dataclass(frozen=True, kw_only=True)
class Expectations:
    """The promises for one step. A field is None where nobody has declared anything."""

    dtype: torch.dtype
    """The coarsest dtype that the step may compute in, which sets its noise budget."""
    seed: int = 0
    """The seed of the noise samples."""
    exact: bool = False
    """The gradient is exact in every precision, so it has no noise budget."""
    ranks: int = 1
    micro_batches: int = 1
    full_window: int = 1
    """The number of micro-batches in a step that is not the short last one of an epoch."""
    loss_weights: LossWeights = field(default_factory=list)
    groups: list[list[str]] = field(default_factory=list)
    """The names of the weights in each parameter group."""
    clip_norm: float | None = None
    """The limit at which the recorded gradient has been clipped by its norm."""
    clip_value: float | None = None
    """The limit at which each element of the recorded gradient has been clipped."""
    skips_overflows: bool = False
    """A step whose gradient is not finite must be skipped."""
    planned_overflow: bool = False
    """The data of this step was made to overflow."""
    ranks_never_part: bool = False
    """The ranks hold equal weights after every step. A script may let them part for a while, as local SGD does."""
    stochastic_rounding: bool = False
    may_round_buffers: bool = False
    dtypes: DeclaredDtypes | None = None
    scaler: ScalerModel | None = None
    """The declared scaler, as it is at the start of training."""
    schedule: DeclaredSchedule | None = None
    resume: DeclaredResume | None = None
    loss_curves: LossCurves | None = None
    """The curves that the losses of the whole run are held against. Only the last step of a free run has them."""
