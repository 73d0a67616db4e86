"""What passes between the ranks of a watched script and the process that judges them."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch

from halfcheck.spec.objective import Promise
from halfcheck.spec.scenario import Optim
from halfcheck.tensors.store import LazyTensor

ShardKey = tuple[str, int, int]  # a weight's name, and the start and length of a run of its elements
Provocation = Literal["growth", "overflow"]


@dataclass(frozen=True, kw_only=True)
class ScalerState:
    name: str
    scale: float
    interval: int | None = None
    """The clean steps between two growths. None for a scale that is fixed, or that the script sets itself."""
    clean: int = 0
    """How many of those have been taken."""
    growth: float = 2.0
    backoff: float = 0.5
    patience: int = 1
    """Overflows up to and including the one that lowers the scale."""
    floor: float = 0.0
    identity: int = 0
    """This differs between scalers."""


@dataclass
class Loss:
    """The tensor that a backward pass started from, taken apart."""

    value: float
    """It is without the framework's factor."""
    factor: float = 1.0
    """The product of all that frameworks and scalers multiplied it by."""
    scale: float = 1.0
    """The part of that factor that is a loss scale."""
    partly_scaled: bool = False
    own_weight: float = 1.0
    """The script's own factor on the whole of it."""
    own_factors: list[float] = field(default_factory=list)
    """Each other factor on it, or on one of its terms."""
    own_divisors: list[float] = field(default_factory=list)
    """The numbers that the script divided the whole of it by."""
    reductions: list[str | None] = field(default_factory=list)
    """Whether each term is a "mean" or a "sum", where that shows."""
    targets: int | None = None
    """The number of targets, if it is one cross-entropy."""
    counted: bool = False
    """It was divided by the count that the framework handed it."""
    partly_counted: bool = False
    """Some of its terms are divided by that count, and others are not."""


@dataclass
class BackwardPass:
    """One backward pass that counts in a step."""

    place: str
    loss: Loss
    promise: Promise | None
    has_injected_inf: bool
    """halfcheck made one element of its gradient infinite."""
    reentrant: bool


@dataclass(eq=False)
class Clip:
    place: str
    limit: float
    by_value: bool
    norm: float | None = None
    """The norm that the call returned."""
    scaled: bool = False
    """The gradients still held the loss scale."""
    cut: bool = False
    """It changed gradients which were still as the backward passes had left them."""
    scale_was_read: bool = False
    """The script had asked for the scale, so the limit may allow for it."""


@dataclass(frozen=True)
class Edit:
    """A change that the script made to gradients by hand, told by their norm."""

    before: float
    after: float
    scaled: bool
    """No scaler had unscaled them yet."""

    @property
    def factor(self) -> float:
        return self.after / self.before if self.before else math.inf


@dataclass(frozen=True)
class ParamGroup:
    names: list[str]
    lr: float | None
    peak_lr: float | None
    """The highest rate that it is known to reach."""
    first_lr: float | None
    """The rate that it was made with."""
    settings: Optim | None
    orthogonalizes: bool


@dataclass
class Updates:
    """What a rank found when it held the optimizer's update against the gradient that it was given."""

    wrong: list[tuple[str, str, str]] = field(default_factory=list)
    """Each has a signature, a weight and a sentence."""
    not_judged: set[str] = field(default_factory=set)
    judged: bool = False
    due: dict[str, tuple[float, float]] = field(default_factory=dict)
    """For half weights, the summed size of the fp32 update at the peak rate, and the part that rounding loses."""


@dataclass
class Setup:
    """What a rank has seen so far that belongs to no one step."""

    frameworks: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    asked: dict[str, str] = field(default_factory=dict)
    """Who was asked for each half precision."""
    inconclusive: set[str] = field(default_factory=set)
    not_seen: set[str] = field(default_factory=set)
    rounded: set[str] = field(default_factory=set)
    """The buffers that a framework rounded, and with which the model goes on to compute in fp32."""
    remarks: set[str] = field(default_factory=set)
    """What could be a mistake, but is the author's to decide."""
    reduced_in: set[str] = field(default_factory=set)
    """The half dtypes in which ranks exchanged tensors."""


@dataclass
class WeightUsage:
    """How the weights of all optimizers stand to the loss, so far."""

    reached: set[str] = field(default_factory=set)
    """A loss had a gradient for each of these."""
    detached: dict[str, str] = field(default_factory=dict)
    """A loss depends on each of these through a detach, which is at the given place."""
    replaced: set[str] = field(default_factory=set)
    """The optimizer holds these, and no model that runs does."""
    unheld: set[str] = field(default_factory=set)
    """These get a gradient, and no optimizer holds them."""
    waiting: list[str] = field(default_factory=list)
    """Where each optimizer was made that has not stepped yet."""
    last_pass: str | None = None
    """The place of the last backward pass."""


@dataclass(kw_only=True)
class StepRecord:
    """One optimizer step on one rank."""

    rank: int
    ranks: int
    device: str
    optimizer: int
    """Optimizers are numbered in the order of their first steps."""
    kind: str
    created_at: str
    place: str
    groups: list[ParamGroup]
    shapes: dict[str, torch.Size]
    computed_in: set[str]
    working_dtypes: set[str]
    master_dtypes: set[str]
    setup: Setup
    weights: WeightUsage

    passes: list[BackwardPass]
    gradients: dict[ShardKey, LazyTensor | None]
    """They are unscaled as the script did it. An engine's are clipped too, and others are as before clipping."""
    unseen: set[str]
    """The weights whose gradient did not come from a backward pass, or could not be seen."""
    managed: bool
    """An engine stands between the backward passes and the optimizer."""
    clips: list[Clip]
    loaded: bool = False
    """The engine has loaded a checkpoint."""
    not_loaded: list[str] = field(default_factory=list)
    reported_norm: float | None = None
    peak_rates: list[float] = field(default_factory=list)
    left_over: dict[str, str] = field(default_factory=dict)
    """The weights whose gradient was not cleared, each with the place of the backward pass that made it."""
    discarded: list[str] = field(default_factory=list)
    """The places of the micro-batches whose gradient was cleared before any optimizer had used it."""
    edit: Edit | None = None
    unscaled: bool = False
    scale_was_read: bool = False
    """The script asked for the scale between its last backward pass and this step."""

    scaler: ScalerState | None = None
    next_scale: float | None = None
    provoked: Provocation | None = None
    skipped: bool = False
    says_skipped: bool | None = None

    changed: tuple[str, str] | None = None
    """The kind and the weight of the first thing that the step changed."""
    spoiled: tuple[str, str] | None = None
    """The same for the first that is no longer finite."""
    started_at: dict[ShardKey, int] = field(default_factory=dict)
    """A digest of the masters before the step."""
    digests: dict[ShardKey, int] = field(default_factory=dict)
    working_digests: dict[str, int] = field(default_factory=dict)
    stale: list[str] = field(default_factory=list)
    """The weights of which the layers were handed another value than the optimizer holds."""
    dummy_step: str | None = None
    """A weight whose optimizer state is that of one step on a zero gradient."""
    updates: Updates = field(default_factory=Updates)
    moves: dict[ShardKey, LazyTensor] = field(default_factory=dict)
    """Where Muon was promised, the update over the learning rate and without decay."""
