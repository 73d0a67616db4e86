"""What passes over the link between rank 0 and another rank, besides `Ended`, `CannotFollow` and the exit code."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Relayed:
    """A message from or to one of the connections that a rank's script has opened. None tells that it has ended."""

    channel: int
    data: bytes | None


@dataclass(frozen=True)
class Freeze:
    """Rank 0 asks a rank to stop its script where it is."""


@dataclass(frozen=True)
class Frozen:
    """A rank has stopped its script, which so cannot react to the end of the others."""
