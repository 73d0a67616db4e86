"""The messages that pass between a script's ranks and their supervisor, besides step records."""

from dataclasses import dataclass
from typing import Any

import torch

from halfcheck.record.loop import Provocation, Setup
from halfcheck.replay.noise import Noise
from halfcheck.spec.scenario import Optim


@dataclass(frozen=True)
class Continue:
    """The supervisor lets a rank go on. `provoke` says what to bring on in this optimizer's next step, if anything."""

    provoke: Provocation | None = None
    target: str | None = None
    """The weight whose gradient is to overflow, if it matters which."""
    trace: bool = False
    """Record the gradient of every value from now on."""
    keeps_sites: bool = False
    """The judge may yet ask where a later step rounds."""


@dataclass(frozen=True)
class ReplayRequest:
    """The supervisor asks a rank to call a method of the step that it has just reported."""

    method: str
    args: tuple[object, ...] = ()


@dataclass(frozen=True)
class Round:
    """One rank's share in a part of a step that exchanges nothing with the rest. Indices are those of its nodes."""

    routes: dict[int, tuple[int, int]]
    """The peer and the tag of each message."""
    losses: list[int]


@dataclass(frozen=True, kw_only=True)
class JointReplay:
    """What one rank is to do in a replay of all ranks together."""

    rounds: list[Round]
    factors: dict[int, float]
    """The factor on each loss, as the script had it when it started the backward pass."""
    precision: torch.dtype
    is_shaped: bool
    noise: Noise | None = None
    shake: Any = None


@dataclass(frozen=True)
class CannotFollow:
    """A rank cannot follow its script any further."""

    reason: str


@dataclass(frozen=True)
class Crashed:
    """An optimizer step raised. A known fault may be the cause."""

    traceback: str
    setup: Setup
    settings: Optim | None


@dataclass(frozen=True)
class Ended:
    """The script of one of a launcher's ranks, other than rank 0, has ended with this exit code."""

    rank: int
    code: int
