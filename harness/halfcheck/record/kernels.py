"""What was measured of single parts of a pass, such as a custom kernel, a compiled graph or a cast to fp8."""

from dataclasses import dataclass
from typing import NamedTuple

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


@dataclass(frozen=True)
class CompiledGraph:
    """One run of a graph that `torch.compile` has compiled."""

    place: str
    error: float
    """How far its results are from those of the same graph run eagerly, relative to those."""
    draws_differ: bool = False
    """It has drawn other random numbers than the eager run."""


@dataclass(frozen=True)
class Culprit:
    """The part of a backward pass in which a right gradient becomes a wrong one."""

    readers: list[str]
    """The modules or lines that it may be. There are several if they hand their gradients to the same tensor."""
    error: float
    is_compiled: bool


@dataclass(frozen=True, kw_only=True)
class Fp8Cast:
    """One cast of a tensor to fp8, with any clamping to that format's range just before it."""

    place: str
    in_backward: bool
    dtype: str
    error: float
    """The share of the tensor's norm that was lost."""
    allowed: float
    """The most that rounding can lose of a tensor within the format's range."""
    reach: float
    """The tensor's largest magnitude, over the format's."""
    flushed: float = 0.0
    """The share of its elements other than zeros that became zero."""


class LayerPass(NamedTuple):
    """The forward or the backward pass of one layer."""

    layer: str
    in_backward: bool


@dataclass(frozen=True)
class Fp8Use:
    """What the linear layers did with fp8 in one step."""

    dtypes: dict[LayerPass, set[str]]
    """The fp8 dtypes that each pass cast to. A pass that did not run has no entry."""
    casts: list[Fp8Cast]
    """The cast that lost most, of each layer and direction."""
