"""The wrong gradient factors that have a name."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from halfcheck.judge.gradient.comparison import Hypothesis
from halfcheck.spec.expectations import Expectations

MOST_CAUSES = 3  # that one step is explained by; more could explain any power of two


@dataclass(frozen=True)
class Cause:
    """A mistake that multiplies the gradient by `before`, clips it or not, and multiplies it by `after`."""

    name: str
    message: str
    before: float = 1.0
    after: float = 1.0
    clips: bool = True


def possible_causes(expected: Expectations, scale: float, next_scale: float) -> list[Cause]:
    """Return the causes that could be at work on this step, likeliest first."""
    micro, ranks = expected.micro_batches, expected.ranks
    clipping = expected.clip_norm is not None
    possible = [
        (next_scale > scale, Cause("growth", "on the step where the scale grew", scale / next_scale)),
        (next_scale < scale, Cause("backoff", "on the step where the scale was lowered", scale / next_scale)),
        (scale != 1, Cause("unscaled_loss", "as if the loss had never been scaled", 1 / scale)),
        (
            scale != 1 and clipping,
            Cause("clipped_while_scaled", "as if clipped while still scaled", scale, 1 / scale),
        ),
        (scale != 1, Cause("not_unscaled", "as if it had never been unscaled", scale)),
        (micro > 1, Cause("accumulation_twice", "as if divided twice by the micro-batches", 1 / micro)),
        (micro > 1, Cause("accumulation_summed", "as if summed over the micro-batches", micro)),
        (ranks > 1, Cause("ranks_twice", "as if divided twice by the ranks", 1 / ranks)),
        (ranks > 1, Cause("ranks_summed", "as if summed over the ranks", ranks)),
        (clipping, Cause("not_clipped", "as if it had not been clipped", clips=False)),
        (True, Cause("sign", "with the wrong sign", -1.0)),
    ]
    return [cause for could, cause in possible if could]


def explanations(possible: list[Cause], limit: float | None) -> Iterator[tuple[tuple[Cause, ...], Hypothesis]]:
    """Yield each combination of causes, simplest first, with the gradient that it would give."""
    for size in range(1, MOST_CAUSES + 1):
        for causes in combinations(possible, size):
            before, after = (
                math.prod(cause.before for cause in causes),
                math.prod(cause.after for cause in causes),
            )
            yield causes, Hypothesis(limit if all(cause.clips for cause in causes) else None, before, after)
