"""Wraps the script's gradient hooks, to see which of them change a gradient, and has `hook_trials.py` test those.

A hook on a tensor shapes the gradient that the script means to have, so a replay calls it too. One that runs after
accumulation counts as an edit by hand. A replay cannot call one on a module, which so casts a doubt on the weights
behind it. A framework's hooks should leave the gradient as it is, so a replay leaves them out.
"""

import copy
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from halfcheck import torch_internals
from halfcheck.script.probe import callers
from halfcheck.script.probe.distributed import world_size
from halfcheck.script.probe.doubts import Doubts
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.gradients import GradientTracker
from halfcheck.script.probe.hook_trials import HookTrials
from halfcheck.script.probe.passes import ScriptHook
from halfcheck.script.probe.patcher import Call, Patcher
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.tape.tape import flat
from halfcheck.tensors.values import is_empty, local, local_gradient


@dataclass
class ModuleHook:
    """A hook that the script has put on a module's backward pass."""

    function: Call
    call: Callable[[Call, nn.Module, tuple[Any, ...]], Any]
    """Calls the function for the real backward pass."""

    def __call__(self, module: nn.Module, *gradients: Any) -> Any:
        return self.call(self.function, module, gradients)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleHook":
        return ModuleHook(copy.deepcopy(self.function, memo), self.call)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.function,)  # a model that is saved whole holds nothing of the probe


@dataclass(kw_only=True)
class HookWrappers:
    """The wrappers of the methods that register hooks."""

    patcher: Patcher
    recorder: ScriptRecorder
    frameworks: Frameworks
    gradients: GradientTracker
    doubts: Doubts
    trials: HookTrials

    def on_tensor(self, original: Call, tensor: torch.Tensor, hook: Call) -> Any:
        if self.frameworks.made_this_call():
            return original(tensor, hook)
        is_taped = tensor.is_leaf or id(tensor) in self.recorder.values
        script_hook = ScriptHook(hook, callers.source_line(), functools.partial(self._call_on_tensor, is_taped))
        if not tensor.is_leaf:  # the hooks of a leaf are read from it at each backward pass
            self.recorder.add_hook(tensor, script_hook)
        return original(tensor, script_hook)

    def on_module(self, original: Call, module: nn.Module, hook: Call, *args: Any, **kwargs: Any) -> Any:
        if self.frameworks.made_this_call():
            return original(module, hook, *args, **kwargs)
        call = functools.partial(self._call_on_module, callers.source_line(), _may_change_gradients(original))
        return original(module, ModuleHook(hook, call), *args, **kwargs)

    def after_accumulation(self, original: Call, tensor: torch.Tensor, hook: Call) -> Any:
        if self.frameworks.made_this_call():
            return original(tensor, hook)
        return original(tensor, functools.partial(self._call_after_accumulation, callers.source_line(), hook))

    def on_communication(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        """Such a hook may compress gradients, whoever registers it."""
        self.doubts.cover_all(_may_change_gradients(original))
        return original(*args, **kwargs)

    def _call_on_tensor(self, is_taped: bool, hook: ScriptHook, gradient: torch.Tensor | None) -> Any:
        factors = self.recorder.scope.running_pass
        if factors is None or gradient is None:
            result, changed = _call_and_compare(functools.partial(hook.function, gradient), [gradient])
            hook.changes_gradient |= changed
            return result

        def effect(given: list[torch.Tensor]) -> torch.Tensor:
            return _left_by(hook.function(given[0]), given)

        with self.patcher.unobserved():
            self.recorder.dataflow.mark_gradient(gradient, factors)
            copies = _copies([gradient], factors.scale)
        exchanges = self.recorder.exchanges.counts.total()
        with self.recorder.script_hook():
            result, changed = _call_and_compare(functools.partial(hook.function, gradient), [gradient])
        hook.communicates |= self.recorder.exchanges.counts.total() > exchanges
        if changed:
            hook.changes_gradient = True
            with self.patcher.unobserved():
                if not is_taped:
                    reason = f"the gradient hook from {hook.place} is on a tensor that was not taped"
                    self.doubts.cover_behind(reason, torch_internals.current_autograd_node())
                self.trials.after_call(hook.place, effect, copies, _left_by(result, [gradient]), factors.scale)
        return result

    def _call_on_module(self, place: str, reason: str, hook: Call, module: nn.Module, groups: tuple[Any, ...]) -> Any:
        """`groups` are the hook's arguments. It may replace the gradients of the first."""
        factors = self.recorder.scope.running_pass
        if factors is None:
            return hook(module, *groups)

        def effect(given: list[torch.Tensor]) -> torch.Tensor:
            remaining = iter(given)
            others = [tuple(None if each is None else next(remaining) for each in group) for group in groups]
            return _left_by(hook(module, *others), others[0])

        with self.patcher.unobserved():
            copies = _copies(flat(groups), factors.scale)
        result, changed = _call_and_compare(functools.partial(hook, module, *groups), groups[0])
        if changed:
            with self.patcher.unobserved():
                self.doubts.cover_behind(reason, torch_internals.current_autograd_node())
                self.trials.after_call(place, effect, copies, _left_by(result, groups[0]), factors.scale)
        return result

    def _call_after_accumulation(self, place: str, hook: Call, weight: torch.Tensor) -> Any:
        factors, gradient = self.recorder.scope.running_pass, weight.grad
        if factors is None or gradient is None:
            return hook(weight)

        def effect(given: list[torch.Tensor]) -> torch.Tensor:
            own, weight.grad = weight.grad, given[0]
            try:
                hook(weight)
                return _left_by(weight.grad, given)
            finally:
                weight.grad = own

        with self.patcher.unobserved():
            before = local_gradient(weight).clone()
        result, changed = _call_and_compare(functools.partial(hook, weight), [gradient])
        if changed or weight.grad is not gradient:
            with self.patcher.unobserved():
                self.gradients.keep_before_hook(weight, before, factors.scale)
                # A hook that steps or that talks to other ranks must not be called again.
                if weight.grad is not None and not is_empty(local(weight.grad)) and world_size() == 1:
                    self.trials.after_call(place, effect, [before], weight.grad, factors.scale)
        return result


def _copies(gradients: Iterable[torch.Tensor | None], scale: float) -> list[torch.Tensor]:
    """Return copies of the gradients that a hook is about to get, if they hold a scale."""
    return [gradient.clone() for gradient in gradients if gradient is not None and scale != 1]


def _left_by(result: Any, given: Any) -> torch.Tensor:
    """Return the gradients that a hook has left, as one tensor. Where it returns None, they are the given ones."""
    gradients = [gradient for gradient in flat([given if result is None else result]) if gradient is not None]
    if len(gradients) == 1:
        return gradients[0]
    return torch.cat([gradient.flatten() for gradient in gradients]) if gradients else torch.zeros(0)


def _may_change_gradients(register: Call) -> str:
    return f"the hook that {register.__name__} is given at {callers.source_line()} may change gradients"


def _call_and_compare(hook: Callable[[], Any], gradients: Any) -> tuple[Any, bool]:
    """Return what a hook returns, and whether it has replaced these gradients or written to them."""
    given = [gradient for gradient in flat([gradients]) if gradient is not None]
    versions = list(map(torch_internals.version_of, given))
    result = hook()
    returned = [gradient for gradient in flat([result]) if gradient is not None]
    replaced = result is not None and list(map(id, returned)) != list(map(id, given))
    return result, replaced or versions != list(map(torch_internals.version_of, given))
