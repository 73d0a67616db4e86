"""Reads an optimizer step backwards to find the gradient that it applied, and forwards to check the rest.

All of it is in float64. `Arithmetic` says how far off each result may be.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from halfcheck.optimizers.rounding import Arithmetic, Bias, Move
from halfcheck.spec.scenario import Optim
from halfcheck.spec.state_kinds import MASTER
from halfcheck.tensors.store import LazyTensor, TensorFile, flattened

CHUNK = 2**15  # elements at a time: the float64 copies stay small, and torch starts no threads for them

Slots = dict[str, torch.Tensor]
Arrays = dict[str, np.ndarray]
ExpectedMoments = dict[str, tuple[np.ndarray, np.ndarray]]  # each slot's value, and how far off it may be


@dataclass(frozen=True)
class Inverted:
    gradient: np.ndarray
    slack: np.ndarray
    """How far off each element of `gradient` may be."""
    moments: ExpectedMoments
    move: Move | None
    """What should have become of the weight. It is None if the gradient was read from just that."""


@dataclass
class Recovered:
    """What one optimizer step did to one parameter."""

    gradient: LazyTensor
    slack: float = 0.0
    """How far, in L2, rounding in the optimizer can have moved `gradient`."""
    wrong: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Slots that do not follow from that gradient: their worst element's error and allowance."""
    slacks: LazyTensor | None = None
    """The slack of each element, where the gradient was read from half weights."""
    visible: bool = False
    """Had the weight stayed as it was, that would have been noticed."""
    within_a_spacing: bool = False
    """The weight is in half precision, and each element is a neighbour of its fp32 result."""
    bias: Bias = Bias()


def chunks(tensors: Mapping[str, LazyTensor]) -> Iterator[Arrays]:
    flat = {key: flattened(value) for key, value in tensors.items()}
    for start in range(0, next(iter(flat.values())).numel(), CHUNK):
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
    def invert(self, lr: float, count: int, old: Arrays, new: Arrays, arithmetic: Arithmetic) -> Inverted:
        """Return the gradient behind this step, and what the other slots and the weight should then hold."""

    @abstractmethod
    def step(self, weight: torch.Tensor, gradient: torch.Tensor, state: Slots, count: int) -> None:
        """Take step number `count` in place. `state` is empty at first, and `gradient` has the sign to descend on."""

    def recover(
        self,
        lr: float,
        count: int,
        before: Mapping[str, LazyTensor],
        after: Mapping[str, LazyTensor],
        arithmetic: Arithmetic | None = None,
        file: TensorFile | None = None,
    ) -> Recovered:
        """Read step number `count` of one parameter. A slot that `before` lacks has not been started.

        With a `file`, a large gradient goes there.
        """
        arithmetic = arithmetic or Arithmetic(after[MASTER].dtype)
        size, tiny, empty = torch.Size([after[MASTER].numel()]), arithmetic.tiny, file.empty if file else torch.empty
        recovered = Recovered(empty(size, dtype=torch.float32), within_a_spacing=arithmetic.half)
        recovered.slacks = empty(size, dtype=torch.float32) if arithmetic.half and not self.slots else None
        squares = 0.0
        for index, (old, new) in enumerate(zip(chunks(before), chunks(after), strict=True)):
            inverted, part = self.invert(lr, count, old, new, arithmetic), slice(index * CHUNK, (index + 1) * CHUNK)
            recovered.gradient[part] = torch.from_numpy(
                -inverted.gradient if self.settings.maximize else inverted.gradient
            )
            squares += float(np.square(inverted.slack + tiny).sum())
            if recovered.slacks is not None:
                recovered.slacks[part] = torch.from_numpy(inverted.slack)
            for slot, (value, allowed) in inverted.moments.items():
                _hold(recovered, slot, new[slot], value, value - allowed - tiny, value + allowed + tiny)
            if inverted.move:
                _hold_weight(recovered, old[MASTER], new[MASTER], inverted.move, arithmetic)
            else:
                recovered.visible = True  # as far as the gradient can be judged
        recovered.slack = math.sqrt(squares)
        return recovered


def _hold_weight(recovered: Recovered, old: np.ndarray, new: np.ndarray, move: Move, arithmetic: Arithmetic) -> None:
    stayed = old * (1 - move.decay)
    exact, (low, high) = stayed - move.descent, arithmetic.bounds(old, move)
    _hold(recovered, MASTER, new, exact, low, high)
    if not recovered.visible:
        recovered.visible = bool(((stayed < low) | (stayed > high))[(old < low) | (old > high)].any())
    if recovered.within_a_spacing:
        recovered.within_a_spacing = bool((abs(new - exact) <= arithmetic.spacing(exact) + move.allowed).all())
    if arithmetic.stochastic:
        recovered.bias += arithmetic.bias(old, new, move)


def _hold(recovered: Recovered, slot: str, got: np.ndarray, due: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """Note the element of a slot that lies farthest outside its bounds, if any does."""
    excess = np.maximum(low - got, got - high)
    if not excess[worst := np.argmax(excess)] <= 0:
        bound = high[worst] if got[worst] > due[worst] else low[worst]
        recovered.wrong.setdefault(slot, (float(abs(got[worst] - due[worst])), float(abs(bound - due[worst]))))
