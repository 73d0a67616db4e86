"""Has an optimizer for which halfcheck has no rule tried once, on clones, in its first step that can move a weight."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from halfcheck.optimizers import half_state
from halfcheck.optimizers.half_state import LostUpdate
from halfcheck.optimizers.properties import Experiments
from halfcheck.optimizers.twin import TwinWeight
from halfcheck.record.step import Update, UpdateTrial
from halfcheck.script.probe.updates import TensorInputs
from halfcheck.spec.precision import HALF
from halfcheck.tensors.store import is_zero
from halfcheck.tensors.values import is_empty, local, norm, wide

MOST_ELEMENTS = 2**24  # of the tensors that one clone holds, unless a single tensor has more


@dataclass
class PendingTrial:
    """What the clones have shown before the live step. It counts only if that step then gives what they gave."""

    inputs: list[TensorInputs]
    expected: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)
    """The sample of each master after the step of a clone."""
    responses: dict[torch.Tensor, float] = field(default_factory=dict)
    has_decay: dict[int, bool] = field(default_factory=dict)
    """Whether weight decay has an effect, by the id of each group that has a matrix and a decay."""
    heeds_rate: bool = False

    def is_faithful(self) -> bool:
        for given in self.inputs:
            twin = TwinWeight.of(wide(given.before), wide(self.expected[given.master]))
            if not norm(wide(given.sample.of(local(given.master))) - twin.value) <= twin.allowed:
                return False
        return True

    def add_to(self, update: Update, name_of: Callable[[torch.Tensor], str]) -> None:
        groups = _by_group(given for given in self.inputs if given.master in self.responses)
        # A whole group that stands still beside one that moves has been frozen by some setting.
        active = [group for group in groups.values() if any(self.responses[given.master] for given in group)]
        unmoved = [given for group in active or groups.values() for given in group if not self.responses[given.master]]
        climbing = [self._climbs(given) for group in active for given in group if self.responses[given.master]]
        update.trial = UpdateTrial(
            unmoved=[name_of(given.master) for given in unmoved],
            climbs=bool(climbing) and all(climbing),
            ignores_rate=not (unmoved or self.heeds_rate),
            ignored_decay=None if unmoved else next(filter(None, map(self._ignored_decay, active)), None),
        )
        update.measured = True

    def _climbs(self, given: TensorInputs) -> bool:
        is_meant = given.group.get("maximize") or (given.group.get("lr") or 0) < 0
        return self.responses[given.master] > 0 and not is_meant

    def _ignored_decay(self, group: list[TensorInputs]) -> float | None:
        settings = group[0].group
        return None if self.has_decay.get(id(settings), True) else float(settings["weight_decay"])


def can_be_tried(inputs: list[TensorInputs]) -> bool:
    return all(given.is_finite for given in inputs) and any(map(_can_move, inputs))


def begin(optimizer: Optimizer, step: Callable[..., Any], inputs: list[TensorInputs]) -> PendingTrial | None:
    """Run the experiments, just before the live step. Return None for an optimizer whose clone cannot step."""
    trial = PendingTrial(inputs)
    try:
        for chunk in _chunks(inputs):
            _try_chunk(trial, optimizer, step, chunk)
    except Exception:  # the optimizer is the script's own, and may need a closure, other ranks or one dtype
        return None
    return trial


def _try_chunk(trial: PendingTrial, optimizer: Optimizer, step: Callable[..., Any], chunk: list[TensorInputs]) -> None:
    experiments_on = partial(_experiments, optimizer, step)
    whole = experiments_on(chunk)
    weights = whole.clone().step(whole.gradients).weights
    trial.expected |= {given.master: given.sample.of(weights[given.master].detach()) for given in chunk}
    if not (moving := list(filter(_can_move, chunk))):
        return
    trial.responses |= experiments_on(moving).responses()
    trial.heeds_rate = trial.heeds_rate or experiments_on(moving).heeds_rate()
    # Some optimizers spare vectors on purpose, so only matrices can show that a decay is ignored.
    matrices = [given for given in moving if given.master.dim() > 1 and not is_empty(given.before)]
    for key, group in _by_group(given for given in matrices if given.group.get("weight_decay")).items():
        trial.has_decay[key] = trial.has_decay.get(key) or experiments_on(group).has_decay()


def lost_to_rounding(
    optimizer: Optimizer, step: Callable[..., Any], inputs: list[TensorInputs]
) -> dict[torch.Tensor, LostUpdate]:
    """Measure what half weights are about to swallow at the peak rate, unless the optimizer makes up for that."""
    half = [given for given in inputs if given.master.dtype in HALF and given.peak_lr and not is_empty(given.before)]
    peaks = {given.master: given.peak_lr for given in half}
    lost = {}
    with suppress(Exception):  # it may insist on its dtype
        for chunk in _chunks(half) if half else ():
            experiments = _experiments(optimizer, step, chunk)
            if experiments.makes_up_for_rounding():
                return {}
            clone = experiments.clone(torch.float32).set("lr", lambda _, tensor: peaks[tensor])
            weights = clone.step(experiments.gradients).weights
            for given in chunk:
                lost[given.master] = half_state.of_weight(local(given.master), weights[given.master].detach())
    return lost


def _experiments(optimizer: Optimizer, step: Callable[..., Any], inputs: list[TensorInputs]) -> Experiments:
    return Experiments(optimizer, step, {given.master: given.whole_gradient() for given in inputs})


def _by_group(inputs: Iterable[TensorInputs]) -> dict[int, list[TensorInputs]]:
    groups: dict[int, list[TensorInputs]] = {}
    for given in inputs:
        groups.setdefault(id(given.group), []).append(given)
    return groups


def _can_move(given: TensorInputs) -> bool:
    return given.group.get("lr") != 0 and not is_zero(given.whole_gradient())


def _chunks(inputs: list[TensorInputs]) -> Iterator[list[TensorInputs]]:
    chunk: list[TensorInputs] = []
    for given in inputs:
        if chunk and sum(local(each.master).numel() for each in (*chunk, given)) > MOST_ELEMENTS:
            yield chunk
            chunk = []
        chunk.append(given)
    yield chunk
