"""Measures how far an optimizer's update is from the same update in fp32. The suite and the probe both call this."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from halfcheck.optimizers.rounding import FP32_ERROR
from halfcheck.optimizers.rule import Recovered, chunks
from halfcheck.optimizers.twin import TwinWeight
from halfcheck.spec.state_kinds import MASTER
from halfcheck.tensors.store import LazyTensor
from halfcheck.tensors.values import norm


@dataclass(frozen=True, kw_only=True)
class Deviation:
    """A master or a moment that is further from its fp32 value than rounding explains."""

    weight: str
    kind: str = MASTER
    method: Literal["rule", "missing", "received", "twin"]
    """How the deviation showed: by the optimizer's rule, as state that the rule needs and that is not there,
    against the gradient that the optimizer received, or against a twin of the optimizer."""
    error: float = 0.0
    allowed: float = 0.0
    ratio: float | None = None
    """The size of the update over that of the twin's."""
    within_a_spacing: bool = False
    """The weight is in half precision, and each element is a neighbour of its fp32 result."""
    clipped: bool = False
    """The update is the right one, but was clipped as only a gradient should be."""
    unscaled: bool = False
    """The update is the right one, but was divided by the loss scale as only a gradient should be."""


def from_rule(weight: str, recovered: Recovered) -> list[Deviation]:
    """Return the master and the moments that do not follow from the gradient which a rule has read back."""
    return [
        Deviation(
            weight=weight,
            kind=kind,
            method="rule",
            error=error,
            allowed=allowed,
            within_a_spacing=kind == MASTER and recovered.within_a_spacing,
        )
        for kind, (error, allowed) in recovered.wrong.items()
    ]


def from_received(weight: str, recovered: Recovered, received: LazyTensor) -> list[Deviation]:
    """Return a deviation if the gradient that was read back is not the one that the optimizer received."""
    tensors = {"read": recovered.gradient, "received": received}
    allowed = FP32_ERROR * norm(received)
    if recovered.slacks is None:
        allowed += recovered.slack
    else:
        tensors["slack"] = recovered.slacks
    squares = 0.0
    for chunk in chunks(tensors):
        beyond_slack = abs(chunk["read"] - chunk["received"]) - chunk.get("slack", 0)
        squares += float(np.square(beyond_slack.clip(0)).sum())
    error = math.sqrt(squares)
    return [Deviation(weight=weight, method="received", error=error, allowed=allowed)] if error > allowed else []


def from_twin(weight: str, before: torch.Tensor, after: torch.Tensor, twin: TwinWeight) -> list[Deviation]:
    """Return a deviation if a master did not move as that of the twin optimizer did."""
    error = norm(after - twin.value)
    if error <= twin.allowed:
        return []
    due = norm(twin.value - before)
    ratio = norm(after.float() - before) / due if due else None
    return [Deviation(weight=weight, method="twin", error=error, allowed=twin.allowed, ratio=ratio)]
