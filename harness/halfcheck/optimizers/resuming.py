"""Tests whether an optimizer's `state_dict` holds all that its steps depend on, by resuming a clone from it."""

import copy
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from halfcheck.errors import NoReference
from halfcheck.optimizers import entries
from halfcheck.optimizers.clone import ByTensor, Clone
from halfcheck.optimizers.properties import Experiments
from halfcheck.spec.precision import HALF
from halfcheck.tape.randomness import GENERATORS
from halfcheck.tensors.values import norm, same, wide

# Seven is no multiple of a usual period, so a count of steps that is lost puts the resumed clone out of phase.
STEPS_BEFORE, STEPS_AFTER = 7, 8


@dataclass(frozen=True, kw_only=True)
class ResumeTrial:
    """What became of a clone that was resumed from another one's `state_dict`."""

    gap: float | None = None
    """How far it ended from the unbroken clone, over how far that moved meanwhile. None if that could not be told."""
    lost: list[str] = field(default_factory=list)
    """The entries and attributes that loading did not bring back."""
    narrowed: list[str] = field(default_factory=list)
    """The entries that it keeps in half precision for good, and the unbroken clone in more."""
    error: str | None = None
    """What it raised in a step that the unbroken clone took."""
    steps: int = STEPS_AFTER

    @property
    def is_undecided(self) -> bool:
        return self.gap is None and not (self.error or self.narrowed)


def try_resuming(experiments: Experiments) -> ResumeTrial:
    if _has_own_saving(experiments.live):
        return ResumeTrial()
    unbroken = _advance(experiments.clone(), experiments.gradients, range(STEPS_BEFORE))
    saved = {x: wide(weight.detach()).clone() for x, weight in unbroken.weights.items()}
    resumed = experiments.clone().resume_from(unbroken)
    _hand_on_generators(unbroken.optimizer, resumed.optimizer)
    lost = _not_restored(unbroken, resumed)
    later_steps = range(STEPS_BEFORE, STEPS_BEFORE + STEPS_AFTER)
    _advance(unbroken, experiments.gradients, later_steps)
    try:
        _advance(resumed, experiments.gradients, later_steps)
    except NoReference:  # halfcheck has stopped the clone, and the optimizer has not failed
        return ResumeTrial()
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        return ResumeTrial(lost=lost, error=f"{type(error).__name__}: {first_line}")
    narrowed = _narrowed(unbroken, resumed)
    if _are_alike(unbroken, resumed):
        return ResumeTrial(gap=0.0, narrowed=narrowed)
    # A gap says nothing of the checkpoint if two unbroken runs part as well.
    control = _advance(experiments.clone(), experiments.gradients, range(STEPS_BEFORE + STEPS_AFTER))
    if not _are_alike(unbroken, control):
        return ResumeTrial(narrowed=narrowed)
    moved = max(_distance(unbroken.weights, saved), _distance(resumed.weights, saved))
    gap = _distance(unbroken.weights, resumed.weights) / moved
    return ResumeTrial(gap=gap if math.isfinite(gap) else None, lost=lost, narrowed=narrowed)


def _has_own_saving(live: Optimizer) -> bool:
    """Tell whether the instance has hooks or methods for its `state_dict`. They could reach the live optimizer."""
    return any("state_dict" in name and value for name, value in vars(live).items())


def _advance(clone: Clone, gradients: ByTensor, steps: range) -> Clone:
    """Step on gradients that vary, since a momentum that is lost may make no difference under a steady one."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        varied = {}
        for tensor, gradient in gradients.items():
            factors = 0.5 + torch.randn(gradient.shape, generator=generator, device="cpu")
            varied[tensor] = gradient * factors.to(gradient)
        clone.step(varied)
    return clone


def _hand_on_generators(unbroken: Optimizer, resumed: Optimizer) -> None:
    """Give both the same random numbers. Other numbers after a resume are as good, and count as no loss."""
    for name, value in vars(unbroken).items():
        if isinstance(value, GENERATORS):
            vars(resumed)[name] = copy.deepcopy(value)


def _not_restored(unbroken: Clone, resumed: Clone) -> list[str]:
    restored = dict(_contents(resumed))
    lost = []
    for (label, index), value in _contents(unbroken):
        with suppress(Exception):  # an attribute may hold anything, and one that cannot be read goes unnamed
            if entries.checksum(value) != entries.checksum(restored.get((label, index))):
                lost.append(label)
    return list(dict.fromkeys(lost))


def _narrowed(unbroken: Clone, resumed: Clone) -> list[str]:
    """A moment that stays in half precision stalls only over many steps, so the gap cannot show that."""
    restored = dict(_contents(resumed))
    narrowed = []
    for (label, index), value in _contents(unbroken):
        theirs = restored.get((label, index))
        is_wide = torch.is_tensor(value) and value.dim() > 0 and value.dtype in (torch.float32, torch.float64)
        if is_wide and torch.is_tensor(theirs) and theirs.dtype in HALF:
            narrowed.append(label)
    return list(dict.fromkeys(narrowed))


def _contents(clone: Clone) -> Iterator[tuple[tuple[str, int | None], Any]]:
    """Yield all that a clone keeps, under a label and the index of the weight that it belongs to."""
    for index, weight in enumerate(clone.weights.values()):
        for key, value in clone.optimizer.state.get(weight, {}).items():
            yield (f"state[{key!r}]", index), value
        for name, value in vars(weight).items():
            yield (f"a weight's .{name}", index), value
    for label, value in entries.shared_entries([clone.optimizer]):
        yield (label, None), value
    for name, value in vars(clone.optimizer).items():
        if name not in ("state", "param_groups", "defaults"):
            yield (f"self.{name}", None), value


def _are_alike(one: Clone, other: Clone) -> bool:
    return all(same(weight.detach(), other.weights[x].detach()) for x, weight in one.weights.items())


def _distance(one: ByTensor, other: ByTensor) -> float:
    return math.hypot(*(norm(wide(one[x].detach()) - wide(other[x].detach())) for x in one))
