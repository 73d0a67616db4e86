"""What a user's training loop did around one optimizer step. Only the probe can see this part of a record."""

import math
from dataclasses import dataclass, field
from typing import Literal

Provocation = Literal["growth", "overflow"]


@dataclass(eq=False)
class Clip:
    """One clipping of the gradients."""

    place: str
    limit: float
    by_value: bool
    norm: float | None = None
    """The norm that the call returned."""
    scaled: bool = False
    """The gradients still held the loss scale."""
    before_any_edit: bool = False
    """The call changed gradients that the script had not yet edited, and so cannot have unscaled by hand."""
    may_allow_for_scale: bool = False
    """The script may know the loss scale, and so may have multiplied the limit by it."""


@dataclass(frozen=True)
class Edit:
    """A change that the script made to gradients by hand, measured by their norm before and after."""

    before: float
    after: float
    scaled: bool
    """No scaler had unscaled the gradients yet."""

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
    inconclusive: set[str] = field(default_factory=set)
    """What may legitimately alter gradients. With any of these, a mismatch gives no verdict."""
    not_seen: set[str] = field(default_factory=set)
    """What ran out of the probe's sight."""
    rounded: set[str] = field(default_factory=set)
    """The buffers that a framework rounded, and with which the model goes on to compute in fp32."""
    remarks: set[str] = field(default_factory=set)
    """What could be a mistake, but is the author's to decide."""
    reduced_in: set[str] = field(default_factory=set)
    """The half dtypes in which ranks exchanged tensors."""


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


@dataclass(kw_only=True)
class Loop:
    """The calls that led up to a step, and what they did to the gradients."""

    place: str
    """The source line of the optimizer step."""
    device: str = "cpu"
    hardware: str = ""
    """The name of the device. The rank gives it, since asking for it takes a CUDA context."""
    setup: Setup = field(default_factory=Setup)
    usage: WeightUsage = field(default_factory=WeightUsage)
    has_engine: bool = False
    """An engine collects, unscales, clips and clears the gradients, out of the script's sight."""
    clips: list[Clip] = field(default_factory=list)
    left_over: dict[str, str] = field(default_factory=dict)
    """The weights whose gradient was not cleared, each with the place of the backward pass that made it."""
    discarded: list[str] = field(default_factory=list)
    """The places of the micro-batches whose gradient was cleared before any optimizer had used it."""
    edit: Edit | None = None
    unscaled: bool = False
    """A scaler has taken the loss scale out of the gradients."""
    scale_was_read: bool = False
    """The script asked for the scale between its last backward pass and this step."""
    provoked: Provocation | None = None
    """The event that halfcheck brought on in this step."""
