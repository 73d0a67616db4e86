"""The messages that pass between a script's ranks and the process that judges them, besides step records."""

from dataclasses import dataclass

from halfcheck.record.step import Provocation, Setup
from halfcheck.spec.scenario import Optim


@dataclass(frozen=True)
class Continue:
    """Lets a rank go on. The next step of this optimizer is to be provoked."""

    provoke: Provocation | None = None


@dataclass(frozen=True)
class ReplayRequest:
    """Calls a method of the step that a rank has just reported."""

    method: str
    args: tuple[object, ...] = ()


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
    """The script has ended under another of a launcher's halfcheck processes."""

    rank: int
    code: int
