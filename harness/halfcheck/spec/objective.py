"""What a framework promises about the weight of each loss in a step."""

import math
from dataclasses import dataclass

# Factors may have been rounded to half precision on their way into a loss.
SAME_FACTOR = 2.0**-8


def is_same_factor(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=SAME_FACTOR)


@dataclass(frozen=True, kw_only=True)
class Promise:
    """How the loss that a framework is handed should count in its rank's gradient. Ranks are then averaged."""

    by: str
    """The framework's name, as a user would write it."""
    weight: float | None = None
    """The factor on the loss. None: one over the number of backward passes in the step."""
    over_tokens: bool = False
    """A loss that is a mean over targets counts by its share of all the targets in the step."""
    count: float | None = None
    """The number of targets in the step, if the framework hands it to the loss to divide by."""
    rows: int = 0
    """The rows of this micro-batch. A count that is off by at most one for each has missed a shift of the labels."""
    across_ranks: bool = False
    """The targets are counted over all ranks."""
    any_caller: bool = False
    """It also holds for a backward pass that the script starts itself, and gives way to any promise within it."""
    hint: str = ""
    """A sentence on the likely cause, for when the promise is broken."""
    tags: tuple[str, ...] = ()
    """Words for that cause. A finding about the broken promise carries them, and known issues can match them."""
