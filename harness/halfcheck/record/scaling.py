"""What the probe has measured of a script's loss scale."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class ScalerState:
    """The settings and counters of a loss scaler at one moment."""

    name: str
    scale: float
    interval: int | None = None
    """The clean steps between two growths. None for a scale that is fixed, or that the script sets itself."""
    clean: int = 0
    """The clean steps that have been taken towards the next growth."""
    growth: float = 2.0
    backoff: float = 0.5
    patience: int = 1
    """The number of overflows up to and including the one that lowers the scale."""
    floor: float = 0.0
    identity: int = 0
    """A number that differs between scalers."""


@dataclass(frozen=True)
class ScalerUpdate:
    """One call of a GradScaler's `update`."""

    before: ScalerState
    saw_overflow: bool
    after: float


@dataclass(frozen=True)
class DroppedOverflow:
    """A scaled backward pass that overflowed, and after which the script took no step."""

    place: str
    scale: float
    was_injected: bool
    was_cleared: bool = True


@dataclass(frozen=True)
class ScaleEffect:
    """A part of the script that gave another result when it was run again without the loss scale."""

    part: Literal["hook", "function", "added_gradient", "loss"]
    place: str
    scale: float
    ratio: float
    """The size of its result with the scale over that without, both unscaled."""


@dataclass(frozen=True)
class Repetition:
    """The runs so far of one gradient through the script's own edits, unscaling and clipping. The first was natural."""

    scales: list[float]
    """The loss scale of each run."""
    products: list[list[float]]
    """The inner products of the gradients that the optimizer received in the runs, over this rank's shards."""
