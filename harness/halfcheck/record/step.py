"""The record of one optimizer step on one rank, and its parts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from halfcheck.optimizers.deviations import Deviation
from halfcheck.optimizers.half_state import LostUpdate
from halfcheck.optimizers.resuming import ResumeTrial
from halfcheck.optimizers.rounding import Bias
from halfcheck.record.kernels import BackwardTrial, Fp8Use
from halfcheck.record.loop import Loop
from halfcheck.record.optimizer_state import StateDigests
from halfcheck.record.parallel import Mesh
from halfcheck.record.passes import BackwardPass
from halfcheck.record.scaling import ScalerState
from halfcheck.record.summaries import StepSummaries
from halfcheck.replay.sketch import ShardSketch
from halfcheck.spec.scenario import Optim
from halfcheck.tensors.store import LazyTensor

ShardKey = tuple[str, int, int]  # a weight's name, and the start and length of a slice of its flattened elements


@dataclass(frozen=True)
class ParamGroup:
    """One parameter group of an optimizer."""

    names: list[str]
    settings: Optim | None = None
    """The group's settings in torch's terms, if the optimizer is of a kind that halfcheck knows."""
    peak_lr: float | None = None
    """The highest learning rate that the group is known to reach."""
    first_lr: float | None = None
    """The learning rate that the group was made with."""
    orthogonalizes: bool = False
    """The update is promised to be an orthogonalized gradient, as Muon's is."""


@dataclass(frozen=True, kw_only=True)
class OptimizerInfo:
    """Which optimizer took the step."""

    number: int = 0
    """Optimizers are numbered in the order of their first steps."""
    kind: str = ""
    created_at: str = ""
    groups: list[ParamGroup] = field(default_factory=list)


@dataclass(kw_only=True)
class Precision:
    """The dtypes that the step really used, by their short names."""

    computed_in: set[str] = field(default_factory=set)
    layers: dict[str, set[str]] = field(default_factory=dict)
    """What each layer with weights returned."""
    working: dict[str, set[str]] = field(default_factory=dict)
    """Each weight, as the layers were handed it."""
    state: dict[tuple[str, str], str] = field(default_factory=dict)
    """Each master and moment, by its kind and its weight."""
    created: dict[str, str] = field(default_factory=dict)
    """Each weight, as it left a framework's init context."""
    rounded_buffers: list[str] = field(default_factory=list)
    """The buffers that lost bits to half precision before the layers read them."""
    fp8: Fp8Use | None = None
    """The suite has this part for a strategy that declares fp8."""


class StaleWeight(NamedTuple):
    """A weight of which the forward pass used another value than the optimizer holds."""

    name: str
    dtype: str
    before_dummy_step: bool = False
    """The value used is the one from before an optimizer step on a zero gradient."""


@dataclass(kw_only=True)
class Weights:
    """The weights that the optimizer trains."""

    shapes: dict[str, torch.Size] = field(default_factory=dict)
    digests_before: dict[ShardKey, int] = field(default_factory=dict)
    """A checksum of this rank's shard of each master, before the step."""
    digests: dict[ShardKey, int] = field(default_factory=dict)
    """The same checksums after the step."""
    copy_digests: dict[str, int] = field(default_factory=dict)
    """A checksum of each working weight that is a copy of its master. Ranks must agree on these."""
    stale: list[StaleWeight] = field(default_factory=list)
    untied: dict[str, str] | None = None
    """The tied weights that have become two, each with the name of its twin."""
    frozen_moved: list[str] | None = None
    """The frozen weights that the step changed."""


@dataclass(kw_only=True)
class OptimizerState:
    """What the optimizer keeps after the step."""

    digests: dict[tuple[str, str], int]
    """A checksum of each moment and of any other entry but the step count, by its key and its weight."""
    counts: dict[str, int]
    shared: dict[str, int] = field(default_factory=dict)
    """A checksum of each entry that belongs to no single weight, by a label such as "param_groups[0]['betas']"."""


@dataclass(kw_only=True)
class Gradients:
    """The gradient that the step applied."""

    observed: bool
    """True if the gradient was seen on its way to the optimizer, and False if it was read back from the update."""
    shards: dict[ShardKey, LazyTensor | None] = field(default_factory=dict)
    """In the suite, this rank's shards, unscaled and clipped."""
    sketches: dict[ShardKey, ShardSketch | None] = field(default_factory=dict)
    """For a script, the sketches of those. They are from before clipping where the script itself clips."""
    edited: dict[ShardKey, ShardSketch | None] = field(default_factory=dict)
    """The sketches of the gradients that a script has changed by hand, after that. None where that cannot be told."""
    slack: dict[str, float] = field(default_factory=dict)
    """How far, in L2, rounding in the optimizer can have moved each gradient that was read back."""
    element_slack: dict[str, LazyTensor] = field(default_factory=dict)
    """The slack of each element, where a gradient was read back from half weights."""
    unseen: set[str] = field(default_factory=set)
    """The weights whose gradient did not come from a backward pass, or could not be seen."""
    reported_norm: float | None = None
    """The norm before clipping, as the framework reports it."""


class StateChange(NamedTuple):
    """A master, a moment or a step count that a step has changed."""

    kind: str
    weight: str
    is_new: bool = False
    """The optimizer had no such state before the step."""


class StepCount(NamedTuple):
    """An optimizer's step count for one weight, beside the one that it should have."""

    weight: str
    count_now: int
    expected: int


@dataclass(frozen=True, kw_only=True)
class UpdateTrial:
    """What experiments on faithful clones have shown of an optimizer."""

    unmoved: list[str] = field(default_factory=list)
    """The weights on which their gradient has no effect."""
    climbs: bool = False
    ignores_rate: bool = False
    ignored_decay: float | None = None


@dataclass(kw_only=True)
class Update:
    """What the step did to the masters and to the optimizer's state."""

    skipped: bool = False
    reported_skipped: bool | None = None
    """What the framework says. None if it has no way to say."""
    first_change: StateChange | None = None
    first_non_finite: StateChange | None = None
    measured: bool = False
    """The update of some weight was held against the same optimizer in fp32."""
    deviations: list[Deviation] = field(default_factory=list)
    wrong_counts: list[StepCount] = field(default_factory=list)
    visible: set[str] = field(default_factory=set)
    """Weights that were to move so far that it would have shown had they stayed."""
    not_repeatable: set[str] = field(default_factory=set)
    """The optimizers whose update cannot be repeated in fp32."""
    trial: UpdateTrial | None = None
    """For an optimizer without a rule, only one step has it."""
    resume: ResumeTrial | None = None
    """Only one step of a script has it."""
    biases: dict[str, Bias] = field(default_factory=dict)
    """Under stochastic rounding, how far each weight fell short of its fp32 update."""
    lost_to_rounding: dict[str, LostUpdate] = field(default_factory=dict)
    """For half weights, the summed size of the fp32 update at the peak rate, and the part that rounding loses."""
    half_moments: dict[tuple[str, str], tuple[str, float]] = field(default_factory=dict)
    """For a profile, the dtype of each half moment and the share of its update that it will lose, by key and weight."""
    orthogonalized: dict[ShardKey, LazyTensor | None] = field(default_factory=dict)
    """For groups that orthogonalize, the update over the learning rate and without weight decay."""


@dataclass(frozen=True, kw_only=True)
class LossScale:
    """The loss scale around the step. The fields are None where there is no scaler."""

    before: float | None = None
    after: float | None = None
    state: ScalerState | None = None
    """The scaler as the step found it, if its counters can be read."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The learning rate of each parameter group."""

    rates: list[float | None] = field(default_factory=list)
    """The rates that this step used."""
    next_rates: list[float] | None = None
    """The rates for the next step, if the scheduler has already been stepped."""
    peak_rates: list[float] = field(default_factory=list)
    """The rates that a scheduler promises to reach, keeping the groups in this proportion on the way."""


class EarlyChange(NamedTuple):
    """A master, a moment or a step count that was not as new before the first step."""

    kind: str
    weight: str
    amount: float
    fits_dummy_step: bool
    """One optimizer step on a zero gradient gives just this."""


class Buffers(NamedTuple):
    """The model's buffers before and after the step."""

    before: Mapping[str, torch.Tensor]
    after: Mapping[str, torch.Tensor]


@dataclass(kw_only=True)
class Checkpoint:
    """What loading a checkpoint has left behind."""

    not_loaded: list[str] = field(default_factory=list)
    """The weights whose masters are not those in the checkpoint."""
    unwanted_state: list[StateChange] = field(default_factory=list)
    """The moments that are not zero, although only the weights were to be loaded."""
    not_exported: list[str] = field(default_factory=list)
    """The weights that the framework's exported fp32 model lacks."""
    misexported: list[str] = field(default_factory=list)
    """The weights that the exported model holds with other values than were saved."""


@dataclass(kw_only=True)
class StepRecord:
    """One optimizer step on one rank."""

    number: int
    """Each optimizer's steps count from 1. Step 0 is the state before the first."""
    rank: int = 0
    ranks: int = 1
    optimizer: OptimizerInfo = OptimizerInfo()
    loss: float | None = None
    """This rank's objective, as the stack computed it. None if it follows from the passes."""
    passes: list[BackwardPass] = field(default_factory=list)
    precision: Precision = field(default_factory=Precision)
    weights: Weights = field(default_factory=Weights)
    update: Update = field(default_factory=Update)
    scale: LossScale = LossScale()
    schedule: Schedule = Schedule()
    gradients: Gradients | None = None
    optimizer_state: OptimizerState | None = None
    state_digests: StateDigests | None = None
    """A script on several ranks has this in place of `optimizer_state`, since its state may be sharded."""
    buffers: Buffers | None = None
    early_changes: list[EarlyChange] | None = None
    """Only the record that is nearest to the start of training has this part."""
    checkpoint: Checkpoint | None = None
    """Only records from after the loading of a checkpoint have this part."""
    backward_trials: list[BackwardTrial] = field(default_factory=list)
    """In the suite, the first step has the trials of a workload's custom kernels. A script's are in its `loop`."""
    loop: Loop | None = None
    summaries: StepSummaries | None = None
    """A script's steps have this part if the run is to have a fingerprint."""
    mesh: Mesh | None = None
    """The supervisor adds this part where the ranks of a script share one model."""

    @property
    def has_injected_inf(self) -> bool:
        return any(each.has_injected_inf for each in self.passes)

    @property
    def is_natural(self) -> bool:
        """This is a script's step that was taken, and was not provoked."""
        return bool(self.loop and not self.loop.provoked and not self.update.skipped)

    @property
    def loss_scale(self) -> float:
        """The loss scale that the passes ran under or, if they ran under none, the one that they should have."""
        used = max((each.loss.scale for each in self.passes), default=1.0)
        return used if used != 1 else self.scale.before or 1.0

    def without_tensors(self) -> "StepRecord":
        """Return a copy that is small enough to keep for the whole run."""
        gradients = self.gradients and replace(self.gradients, shards={}, sketches={}, edited={}, element_slack={})
        update = replace(self.update, orthogonalized={})
        return replace(self, gradients=gradients, update=update, buffers=None, summaries=None)
