"""What a user's training loop did around one optimizer step. Only the probe can see this part of a record."""

import math
from dataclasses import dataclass, field
from typing import Literal

from halfcheck.record.kernels import BackwardTrial, CompiledGraph, Fp8Cast
from halfcheck.record.rounding import HalfAverage
from halfcheck.record.scaling import DroppedOverflow, Repetition, ScaleEffect, ScalerUpdate

Provocation = Literal["growth", "overflow", "nan", "repeat_unscaled", "repeat_scaled"]
# A real overflow leaves infinities and NaNs. A script that has clamped the infinity away is then given a NaN.
OVERFLOWS = ("overflow", "nan")
# These hand the script the gradient of an earlier step again: under a loss scale of 1, or under its own.
REPEATS = ("repeat_unscaled", "repeat_scaled")


@dataclass(eq=False)
class Clip:
    """One clipping of the gradients."""

    place: str
    limit: float
    by_value: bool
    norm: float | None = None
    """The norm that the call returned, or was given."""
    scale: float = 1.0
    """The loss scale that gradients still held, if the call cut any."""
    scaled_bystander: str | None = None
    """A weight that this step does not update, if the scale was only in the gradients of such weights."""
    unheld_share: float = 0.0
    """The share of the squared norm, if the call cut anything, that lay in gradients which nobody uses or clears."""
    before_any_edit: bool = False
    """The call changed gradients that the script had not yet edited, and so cannot have unscaled by hand."""
    may_allow_for_scale: bool = False
    """The script may know the loss scale, and so may have multiplied the limit by it."""
    kept: float = 1.0
    """The norm of the gradients after the call, over that before it."""
    of_partial_sum: bool = False
    """A later backward pass added to a gradient that the call had cut."""


@dataclass(frozen=True)
class Edit:
    """A change that the script made to gradients by hand, measured by their norm before and after."""

    before: float
    after: float
    scaled: bool
    """No scaler had unscaled the gradients yet."""
    is_scalar: bool = False
    """Every element was multiplied by the same number."""
    place: str | None = None
    """The last line that wrote to a gradient in place."""

    @property
    def factor(self) -> float:
        return self.after / self.before if self.before else math.inf


@dataclass
class Setup:
    """What a rank has seen so far that belongs to no one step."""

    frameworks: dict[str, str] = field(default_factory=dict)
    """The words for each framework in use, by its strategy name."""
    versions: dict[str, str] = field(default_factory=dict)
    asked: dict[str, str] = field(default_factory=dict)
    """Who was asked for each half precision."""
    needs_gpu: set[str] = field(default_factory=set)
    """The autocast contexts and scalers that torch has switched off for want of a GPU."""
    not_seen: set[str] = field(default_factory=set)
    """What ran out of the probe's sight."""
    rounded: set[str] = field(default_factory=set)
    """The buffers that a framework rounded, and with which the model goes on to compute in fp32."""
    remarks: set[str] = field(default_factory=set)
    """What could be a mistake, but is the author's to decide."""
    reduced_in: set[str] = field(default_factory=set)
    """The half dtypes in which ranks exchanged tensors."""
    tf32: set[str] = field(default_factory=set)
    """The kinds of operator that computed in fp32 while they were allowed to use TF32."""
    is_autocast_forced: bool = False
    """`profile --as` has run an fp32 model under autocast."""
    idle_clips: dict[str, float] = field(default_factory=dict)
    """By its place, the limit of each clipping call that has never had a gradient which a step went on to use."""


@dataclass
class WeightUsage:
    """How the losses so far have depended on the weights of all optimizers."""

    reached: set[str] = field(default_factory=set)
    """The weights that some loss had a gradient for."""
    detached: dict[str, str] = field(default_factory=dict)
    """The weights that a loss depends on only through a detach, each with the place of that detach."""
    replaced: set[str] = field(default_factory=set)
    """The weights that the optimizer holds and that no running model does."""
    unheld: set[str] = field(default_factory=set)
    """The weights that get a gradient and that no optimizer holds."""
    waiting: list[str] = field(default_factory=list)
    """Where each optimizer was made that has not stepped yet."""
    last_pass: str | None = None
    """The place of the last backward pass."""


@dataclass(frozen=True)
class Recomputation:
    """A checkpointed block whose backward pass is not that of its forward pass."""

    place: str
    cause: Literal["no_input_needs_gradient", "other_draws", "other_weights", "other_result"]
    weights: frozenset[str]
    """The weights that the block read on its first run or, for "other_weights", on that run alone."""


@dataclass(frozen=True)
class RateCourse:
    """What a copy of the script's scheduler did to the highest learning rate. Positions count the scheduler's steps."""

    first_rates: list[float]
    """The rates from the present position on, as many as the judged steps may need."""
    peak: tuple[int, float]
    end: tuple[int, float]
    """Where the rate is first at its lowest after the peak."""
    rises_again: bool
    horizon: int


@dataclass(kw_only=True)
class Loop:
    """The calls that led up to a step, and what they did to the gradients."""

    place: str
    """The source line of the optimizer step."""
    seconds: float = 0.0
    """The time that the script has taken for this step."""
    device: str = "cpu"
    hardware: str = ""
    """The name of the device. The rank gives it, since asking for it takes a CUDA context."""
    setup: Setup = field(default_factory=Setup)
    usage: WeightUsage = field(default_factory=WeightUsage)
    has_engine: bool = False
    """An engine collects, unscales, clips and clears the gradients, out of the script's sight."""
    by_hand: bool = False
    """No optimizer of torch's took the step. It shows only in that the weights have changed."""
    has_new_optimizer: bool = False
    """The optimizer keeps state, and was made anew since the last step."""
    provoked: Provocation | None = None
    """The event that halfcheck brought on in this step."""
    doubts: dict[str, set[str]] = field(default_factory=dict)
    """What may legitimately have altered gradients, each with the weights that it touches."""

    # The gradient's way to the optimizer
    clips: list[Clip] = field(default_factory=list)
    edit: Edit | None = None
    left_over: dict[str, str] = field(default_factory=dict)
    """The weights whose gradient was not cleared, each with the place of the backward pass that made it."""
    discarded: list[str] = field(default_factory=list)
    """The places of the micro-batches whose gradient was cleared before any optimizer had used it."""
    unused: list[str] = field(default_factory=list)
    """The places of the other passes whose gradient was cleared before anything had read it."""
    rank_divisors: dict[str, float] = field(default_factory=dict)
    """For each weight where the script has set it, what the sum over the ranks is divided by."""

    # Model parallelism
    has_exchanges: bool = False
    """A forward pass of the step has sent or received tensors, or has read a DTensor."""
    declared_axes: dict[tuple[int, ...], str] = field(default_factory=dict)
    """This rank's group on each axis of the meshes that the weights lie on, with the name of the axis."""

    # The loss scale
    unscaled: bool = False
    """A scaler has taken the loss scale out of the gradients."""
    scaler_updates: list[ScalerUpdate] = field(default_factory=list)
    """The updates of this step's GradScaler that no earlier record has."""
    scale_overrides: int = 0
    """How often halfcheck has set that scaler's scale so far."""
    dropped_overflows: list[DroppedOverflow] = field(default_factory=list)
    is_stuck: bool = False
    """The script keeps leaving its steps out after overflows, and this record stands for those."""
    scale_effects: list[ScaleEffect] = field(default_factory=list)
    scale_may_matter: bool = False
    """Only a repetition of this step can show whether the loss scale changes its gradient."""
    repetition: Repetition | None = None

    # Custom kernels, compiled code and rounding
    fp8_casts: list[Fp8Cast] = field(default_factory=list)
    graphs: list[CompiledGraph] = field(default_factory=list)
    backward_trials: list[BackwardTrial] = field(default_factory=list)
    """Only rank 0 has them, for the kernels that no earlier step has used."""

    half_averages: list[HalfAverage] = field(default_factory=list)
    """The updates since the last step of any optimizer."""

    # The set-up of the training
    idle_layers: list[str] = field(default_factory=list)
    """If the whole model ran in evaluation mode, the kinds of its layers that this switches off, one for each."""
    target_offset: int | None = None
    """In a causal model, how far ahead of the last token that a prediction sees its target lies."""
    recomputations: list[Recomputation] = field(default_factory=list)
    scheduler_position: int | None = None
    rate_course: RateCourse | None = None
    """Only an optimizer's first record has it."""
