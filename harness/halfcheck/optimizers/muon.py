"""The size of Muon's update, which does not depend on the size of the gradient."""

import math
from functools import cache

import torch

from halfcheck.spec.precision import roundoff

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # the coefficients of the odd polynomial that Muon applies
ROUNDS = 5
# Muon computes in bf16, with five products in each round.
ERROR = 5 * ROUNDS * roundoff(torch.bfloat16)


def size_of(update: torch.Tensor) -> float:
    """Return the largest singular value of an update, without the factor that Muon puts on a tall matrix."""
    rows, columns = update.shape
    return torch.linalg.matrix_norm(update, 2).item() / math.sqrt(max(1, rows / columns))


@cache
def band(rank: int) -> tuple[float, float]:
    """Return the lowest and the highest `size_of` that Muon can give for a matrix of this rank."""
    largest = torch.linspace(rank**-0.5, 1, 1000)  # what normalizing can leave of the largest singular value
    for _ in range(ROUNDS):
        largest = _polynomial(largest)
    # A smaller singular value may overtake the largest, up to the polynomial's own peak.
    peak = _polynomial(torch.linspace(0, 1, 1000)).max().item()
    return largest.min().item() * (1 - ERROR), peak * (1 + ERROR)


def _polynomial(x: torch.Tensor) -> torch.Tensor:
    a, b, c = NEWTON_SCHULZ
    return a * x + b * x**3 + c * x**5
