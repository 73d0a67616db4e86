"""Tests whether the loss scale changes what a gradient hook does, by calling the hook again without the scale."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from halfcheck import torch_internals
from halfcheck.record.scaling import ScaleEffect
from halfcheck.replay.noise import MARGIN
from halfcheck.script.probe.dataflow import Dataflow
from halfcheck.script.probe.scalers import ScalerRegistry
from halfcheck.spec.objective import SAME_FACTOR
from halfcheck.tape import randomness
from halfcheck.tensors.values import local, norm, wide

# A hook of any kind, as a function from the gradients that it is given to the one that it leaves.
Effect = Callable[[list[torch.Tensor]], torch.Tensor]


@dataclass(frozen=True)
class HookCall:
    """What a hook made of some gradients. All tensors have been divided by the scale that it ran under."""

    given: list[torch.Tensor]
    result: torch.Tensor
    scale: float
    scatter: float
    """How far a second call with the very same gradients fell from the first."""


class HookTrials:
    """A hook may hold a number that was derived from the scale. Then only a step at a scale of 1 can tell."""

    def __init__(self, scalers: ScalerRegistry, dataflow: Dataflow) -> None:
        self._scalers = scalers
        self._dataflow = dataflow
        self._calls: Counter[str] = Counter()  # in the running pass, by the hooks' line
        self._suspects: dict[str, tuple[int, HookCall]] = {}  # for each line, one call with its position

    @property
    def is_waiting(self) -> bool:
        """Some hook has to be called in a step whose scale is 1."""
        return bool(self._suspects)

    def begin_pass(self) -> None:
        self._calls.clear()

    def after_call(
        self, place: str, hook: Effect, given: list[torch.Tensor], result: torch.Tensor, scale: float
    ) -> None:
        """Test a hook that has just made `result` of the `given` gradients, which hold this scale."""
        self._calls[place] += 1
        position, suspect = self._suspects.get(place, (0, None))
        scaler = self._scalers.last_used
        if scaler is None or torch_internals.is_dtensor(result):
            return
        with suppress(RuntimeError), randomness.undisturbed():  # a hook need not work on fp32
            if scale != 1:
                again = _call(hook, given)
                scatter = norm(again - wide(local(result))) / scale
                call = HookCall([wide(each) / scale for each in given], again / scale, scale, scatter)
                with torch_internals.other_scale(scaler, 1.0):
                    effect = _compare(place, hook, call)
                if effect and self._dataflow.scale_was_read:
                    self._suspects.setdefault(place, (self._calls[place], call))
                elif effect:
                    self._scalers.effects.append(effect)
            elif suspect and position == self._calls[place] and scaler.get_scale() == 1:
                del self._suspects[place]
                self._scalers.effects += filter(None, [_compare(place, hook, suspect)])


def _call(hook: Effect, gradients: list[torch.Tensor]) -> torch.Tensor:
    return wide(local(hook([wide(gradient).clone() for gradient in gradients])))


def _compare(place: str, hook: Effect, call: HookCall) -> ScaleEffect | None:
    """Call a hook on the unscaled gradients, and return the scale's effect if there is one."""
    unscaled = _call(hook, call.given)
    size = norm(unscaled)
    if size and norm(unscaled - call.result) > MARGIN * (call.scatter + SAME_FACTOR * size):
        return ScaleEffect("hook", place, call.scale, norm(call.result) / size)
    return None
