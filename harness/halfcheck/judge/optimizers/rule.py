"""Reads an optimizer step backwards to find the gradient that it applied, and forwards to check the rest.

All of it is in float64. A result may be off by ROUNDINGS roundings of each term that went into it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch

from halfcheck.spec.precision import roundoff
from halfcheck.spec.scenario import Optim
from halfcheck.trace.records import MASTER

# The longest chain is Adam's update: two bias corrections, two roots, eps, three divisions, the
# learning rate, the decay and the subtraction, with five settings that a kernel may round to fp32.
ROUNDINGS = 16
CHUNK = 2**16  # elements at a time, so that the float64 copies stay small

Slots = dict[str, torch.Tensor]
Arrays = dict[str, np.ndarray]
Expected = dict[str, tuple[np.ndarray, np.ndarray]]  # each slot's value, and how far off it may be
Inverted = tuple[np.ndarray, np.ndarray, Expected]


@dataclass
class Recovered:
    """What one optimizer step did to one parameter."""

    gradient: torch.Tensor
    slack: float = 0.0
    """How far, in L2, rounding in the optimizer can have moved `gradient`."""
    wrong: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Slots that do not follow from that gradient: their worst element's error and allowance."""


def chunks(tensors: Slots) -> Iterator[Arrays]:
    flat = {key: value.reshape(-1) for key, value in tensors.items()}
    for start in range(0, len(next(iter(flat.values()))), CHUNK):
        yield {key: value[start : start + CHUNK].double().numpy() for key, value in flat.items()}


class UpdateRule(ABC):
    """How one kind of optimizer turns a gradient into new masters and new state."""

    counts_steps = False
    """The update depends on the step count, so that count has to be right."""

    def __init__(self, settings: Optim) -> None:
        self.settings = settings

    @property
    @abstractmethod
    def slots(self) -> tuple[str, ...]:
        """The keys of the tensors that the optimizer keeps for each parameter."""

    @abstractmethod
    def invert(self, lr: float, count: int, old: Arrays, new: Arrays, error: float) -> Inverted:
        """Return the gradient behind this step, how far off it may be, and what the other slots should hold.

        `error` is the relative error that rounding may have given each term.
        """

    @abstractmethod
    def step(self, weight: torch.Tensor, gradient: torch.Tensor, state: Slots, count: int) -> None:
        """Take step number `count` in place. `state` is empty at first, and `gradient` has the sign to descend on."""

    def recover(self, lr: float, count: int, before: Slots, after: Slots) -> Recovered:
        """Read step number `count` of one parameter. A slot that `before` lacks has not been started."""
        dtype = after[MASTER].dtype
        error = ROUNDINGS * roundoff(dtype)
        tiny = torch.finfo(dtype).smallest_normal  # kernels may flush anything below it
        recovered = Recovered(torch.empty(after[MASTER].numel()))
        squares = 0.0
        for index, (old, new) in enumerate(zip(chunks(before), chunks(after), strict=True)):
            gradient, slack, expected = self.invert(lr, count, old, new, error)
            recovered.gradient[index * CHUNK : (index + 1) * CHUNK] = torch.from_numpy(gradient)
            squares += float(np.square(slack + tiny).sum())
            for slot, (value, allowed) in expected.items():
                off = np.abs(new[slot] - value)
                worst = np.argmax(off - allowed)
                if not off[worst] <= allowed[worst] + tiny:
                    recovered.wrong.setdefault(slot, (float(off[worst]), float(allowed[worst])))
        recovered.slack = math.sqrt(squares)
        if self.settings.maximize:
            recovered.gradient.neg_()
        return recovered
