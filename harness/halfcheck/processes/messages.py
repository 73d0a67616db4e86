"""What passes between the supervisor and its ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Rank:
    """What the callable is given."""

    index: int
    device: torch.device
    folder: str
    """A private temporary folder."""
    send: Callable[[Any], None]


@dataclass(frozen=True)
class Order:
    work: Callable[[Rank], None]
    world_size: int
    store: tuple[str, int]
    timeout: float


@dataclass(frozen=True)
class Seat:
    """One rank's place on its machine."""

    rank: int
    local_rank: int
    local_size: int
    node: int = 0
    gpu: str | None = None
    """The one GPU that this rank sees, where ranks have to share GPUs."""


@dataclass(frozen=True)
class Event:
    rank: int


@dataclass(frozen=True)
class Sent(Event):
    value: Any


@dataclass(frozen=True)
class Printed(Event):
    text: str


@dataclass(frozen=True)
class Raised(Event):
    summary: str
    traceback: str


@dataclass(frozen=True)
class Finished(Event):
    """The callable returned. An exit code of 0 does not show that."""


@dataclass(frozen=True)
class Exited(Event):
    how: str


@dataclass(frozen=True)
class Located(Event):
    """A rank's answer to "where are you?"."""

    collective: str | None
    """The oldest collective that it has not completed, or else its latest."""
    routine: bool
    """It has made the same call before."""
    waiting: bool = True
    stack: str = ""
