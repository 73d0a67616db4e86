"""The backward passes that count in a step, and the loss that each started from."""

from dataclasses import dataclass, field

from halfcheck.spec.objective import Promise


@dataclass
class Loss:
    """The tensor that a backward pass started from, taken apart into its terms and factors."""

    value: float
    """The value of the loss without `factor`."""
    factor: float = 1.0
    """The product of all that frameworks and scalers multiplied the loss by."""
    scale: float = 1.0
    """The part of `factor` that is a loss scale."""
    partly_scaled: bool = False
    """Some terms were multiplied by the loss scale, and others were not."""
    own_weight: float = 1.0
    """The script's factor on the whole loss."""
    own_factors: list[float] = field(default_factory=list)
    """Each factor that the script put on the whole loss, or on every one of its terms."""
    own_divisors: list[float] = field(default_factory=list)
    """The numbers that the script divided the whole loss by."""
    reductions: list[str | None] = field(default_factory=list)
    """Whether each term is a "mean" or a "sum", where that shows. A sum over its own count is a mean."""
    totals: list[list[float]] = field(default_factory=list)
    """For each term, what the weights of its targets add up to under the script's factors. A plain mean has 1.

    A sum has several totals, since its targets may be its elements, its rows, or those that a mask leaves.
    """
    sum_is_divided: bool = False
    """A summed term is divided by a number that is not its own count."""
    targets: int | None = None
    """The number of targets, if the loss is one cross-entropy."""
    divided_by_count: bool = False
    """The loss was divided by the count of targets that the framework handed it."""
    undivided_factors: list[list[float]] = field(default_factory=list)
    """If only some terms were divided by that count, the script's factors on each of the others."""
    crossed_rows: int | None = None
    """The number of rows, if a term combines a column of predictions with a row of constants, each with each."""
    gathered_at: str | None = None
    """Where the loss got other ranks' results from, without a way back for their gradient."""
    dead_terms: list[tuple[str, float]] = field(default_factory=list)
    """The place and the value of each summand that was computed from the weights and gives them no gradient."""


@dataclass(frozen=True)
class Unscaling:
    """The loss scale that a backward pass held, and what a scaler has divided its gradient by since."""

    place: str
    scale: float
    divisor: float
    partly_scaled: bool = False
    by_other_scaler: bool = False


@dataclass
class BackwardPass:
    """One backward pass that counts in a step."""

    place: str
    """The source line that started the pass. The suite leaves it empty."""
    loss: Loss
    promise: Promise | None
    """The weight that a framework has promised to give this pass."""
    has_injected_inf: bool = False
    """halfcheck made one element of the gradient infinite, which the tape does not hold."""
    unscalings: list[Unscaling] = field(default_factory=list)
    """How the scale went into this pass and came out again. The passes that continue it add entries of their own."""
    cache_error: float = 0.0
    """How far the results that a cached gradient was handed on to are from those that it was computed for."""
    data: list[int] = field(default_factory=list)
    """With several ranks, a checksum of each tensor of data that the forward pass read."""
