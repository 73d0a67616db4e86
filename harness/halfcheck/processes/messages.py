"""The messages that pass between the supervisor and its ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class RankContext:
    """The argument of the function that runs on each rank."""

    index: int
    device: torch.device
    folder: str
    """A private temporary folder."""
    send: Callable[[Any], None]


@dataclass(frozen=True)
class RunRequest:
    """The supervisor's request to run a function on all ranks."""

    work: Callable[[RankContext], None]
    world_size: int
    store: tuple[str, int]
    timeout: float


@dataclass(frozen=True)
class RankPosition:
    """One rank's place on its machine."""

    rank: int
    local_rank: int
    local_size: int
    node: int = 0
    gpu: str | None = None
    """The one GPU that this rank sees, where ranks have to share GPUs."""


@dataclass(frozen=True)
class RankEvent:
    """Something that a rank did, as the supervisor learns of it."""

    rank: int


@dataclass(frozen=True)
class Sent(RankEvent):
    value: Any


@dataclass(frozen=True)
class Printed(RankEvent):
    text: str


@dataclass(frozen=True)
class Raised(RankEvent):
    summary: str
    traceback: str


@dataclass(frozen=True)
class Finished(RankEvent):
    """The rank's function returned, which an exit code of 0 would not prove."""


@dataclass(frozen=True)
class Exited(RankEvent):
    how: str


@dataclass(frozen=True)
class Located(RankEvent):
    """A rank's answer to "where are you?"."""

    collective: str | None
    """The oldest collective that the rank has not completed, or else its latest."""
    routine: bool
    """Whether the rank has made the same call before."""
    waiting: bool = True
    stack: str = ""
