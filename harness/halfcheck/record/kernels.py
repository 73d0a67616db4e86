"""What came of holding a custom backward pass against its own forward pass."""

from dataclasses import dataclass

from halfcheck.replay.custom_backward import TrialOutcome


@dataclass(frozen=True)
class BackwardTrial:
    """The result for one custom autograd function or operator."""

    name: str
    place: str
    """Where its backward pass is defined or, if that is not known, where the script has run it."""
    outcome: TrialOutcome
    argument: int = 0
    """For a mismatch, the argument whose gradient is furthest off, counted from 1."""
    error: float = 0.0
    """How far that gradient is from the derivative, relative to the derivative."""
