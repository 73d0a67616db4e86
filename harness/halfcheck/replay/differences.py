"""Differentiates one call numerically, and compares that with what its backward pass claims.

Finite differences need nothing but the forward pass, so they work for a kernel in any language. They are taken along
the directions in which the weights can really move each input. So a backward pass need not be right for inputs that
cannot occur, such as a matrix that is not symmetric.
"""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

import numpy as np
import torch

from halfcheck.replay.calls import KernelCall, Tensors
from halfcheck.replay.noise import MARGIN, SCALAR_ROUNDINGS, unit

# Shares of a direction. A long step errs by the curvature and a short one by rounding, so their gap measures both.
STEPS = (2.0**-1, 2.0**-3, 2.0**-5, 2.0**-9)
# Rounding to bf16 alone could do as much, so a smaller mismatch is taken for an approximation.
SMALLEST_ERROR = MARGIN * SCALAR_ROUNDINGS * unit(torch.bfloat16)
NEGLIGIBLE = 2.0**-16  # of the largest derivative that a call could have: what fp32 leaves where the terms cancel


@dataclass(frozen=True)
class Agreement:
    """How the backward pass compares with the derivative, for one input and one incoming gradient."""

    result: Literal["same", "both_zero", "flat", "differs", "unknown"]
    """It is "flat" if only the derivative is zero, and "unknown" if the differences do not converge."""
    error: float = 0.0


@dataclass
class Projection:
    """One incoming gradient, and the derivatives of its product with the results along each direction so far."""

    incoming: Tensors
    outgoing: Tensors
    claimed: dict[int, list[float]] = field(default_factory=dict)
    measured: dict[int, list[list[float]]] = field(default_factory=dict)
    """By input, direction and step."""
    reach: dict[int, float] = field(default_factory=dict)
    """The largest that a derivative would be if none of its terms cancelled."""

    @classmethod
    def of(cls, call: KernelCall, incoming: Tensors) -> "Projection":
        return cls(incoming, call.backward(incoming))

    def compare(self) -> dict[int, Agreement]:
        negligible = NEGLIGIBLE * max(self.reach.values(), default=0.0)
        return {
            at: _compare(np.array(self.claimed[at]), np.array(self.measured[at]).T, negligible) for at in self.claimed
        }


def add_direction(call: KernelCall, other: KernelCall, projections: list[Projection]) -> bool:
    """Move each input of a call, one at a time, towards what it is in another call. Return whether a result jumped."""
    has_jumped = False
    for position, x in call.inputs.items():
        direction = other.inputs[position] - x
        slopes = [_slopes(call, position, direction, step) for step in STEPS]
        has_jumped |= any(_jumps(slopes[0][at], slopes[1][at]) for at in slopes[0])
        for projection in projections:
            terms = _terms(projection.outgoing[position], direction)
            projection.claimed.setdefault(position, []).append(float(terms.sum()))
            measured = [sum(float(_terms(projection.incoming[at], each[at]).sum()) for at in each) for each in slopes]
            projection.measured.setdefault(position, []).append(measured)
            sizes = [float(_terms(projection.incoming[at], slope).norm()) for at, slope in slopes[0].items()]
            projection.reach[position] = max(projection.reach.get(position, 0.0), float(terms.norm()), *sizes)
    return has_jumped


def _slopes(call: KernelCall, position: int, direction: torch.Tensor, step: float) -> Tensors:
    # Some kernels compute less, or otherwise, if no input needs a gradient.
    inputs = {at: x.detach().requires_grad_() for at, x in call.inputs.items()}
    with torch.enable_grad():
        ahead = call.forward(inputs | {position: inputs[position] + step * direction})
        behind = call.forward(inputs | {position: inputs[position] - step * direction})
    return {at: (ahead[at].detach() - behind[at].detach()) / (2 * step) for at in ahead}


def _jumps(long: torch.Tensor, short: torch.Tensor) -> bool:
    """A jump gives a spike that a shorter step misses or makes higher. A kink changes a slope by half at most."""
    return bool(long.any()) and bool((long - short).norm() > 0.75 * long.norm())


def _terms(gradient: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
    return (gradient.conj() * change).real


def _compare(claimed: np.ndarray, by_step: np.ndarray, negligible: float) -> Agreement:
    if not (np.isfinite(claimed).all() and np.isfinite(by_step).all()):
        return Agreement("unknown")
    size = np.linalg.norm
    if min(map(size, by_step)) <= negligible:
        return Agreement("both_zero" if size(claimed) <= negligible else "flat")
    error = float(min(size(claimed - measured) / size(measured) for measured in by_step))
    if error <= SMALLEST_ERROR:
        return Agreement("same", error)
    long, short = min(pairwise(by_step), key=lambda pair: size(pair[0] - pair[1]))
    scatter = size(long - short) / size(short)
    has_converged = MARGIN * scatter < min(error - SMALLEST_ERROR, 1.0)
    return Agreement("differs", float(size(claimed - short) / size(short))) if has_converged else Agreement("unknown")
