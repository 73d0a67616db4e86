"""Wraps the script's gradient hooks, to see which of them change a gradient, and whether the loss scale matters to that.

A hook on a tensor shapes the gradient that the script means to have, so a replay calls it too. A replay cannot call the
other kinds, so one that changes something casts a doubt on the weights behind it. A framework's hooks should leave the
gradient as it is, so a replay leaves them out, and shows it if they do not.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.script.probe import callers
from halfcheck.script.probe.doubts import Doubts
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.gradients import GradientTracker
from halfcheck.script.probe.hook_trials import HookTrials
from halfcheck.script.probe.optimizers import OptimizerRegistry
from halfcheck.script.probe.passes import ScriptHook
from halfcheck.script.probe.patcher import Call, Patcher
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.shards import weights_of
from halfcheck.tape.tape import flat


@dataclass
class ModuleHook:
    """A backward hook on a module, which says when it has changed a gradient."""

    function: Call
    on_change: Callable[[], None]

    def __call__(self, module: torch.nn.Module, *gradients: Any) -> Any:
        result, changed = _call_and_compare(functools.partial(self.function, module, *gradients), gradients[0])
        if changed:
            self.on_change()
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleHook":
        return ModuleHook(copy.deepcopy(self.function, memo), self.on_change)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.function,)  # a model that is saved whole holds nothing of the probe


@dataclass(kw_only=True)
class HookWrappers:
    """The wrappers of the methods that register hooks."""

    patcher: Patcher
    recorder: ScriptRecorder
    frameworks: Frameworks
    optimizers: OptimizerRegistry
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

    def on_module(self, original: Call, module: torch.nn.Module, hook: Call, *args: Any, **kwargs: Any) -> Any:
        if self.frameworks.made_this_call():
            return original(module, hook, *args, **kwargs)
        reason = _may_change_gradients(original)

        def on_change() -> None:
            with self.patcher.unobserved():
                self.doubts.cover_behind(reason, torch_internals.current_autograd_node())

        return original(module, ModuleHook(hook, on_change), *args, **kwargs)

    def after_accumulation(self, original: Call, tensor: torch.Tensor, hook: Call) -> Any:
        if self.frameworks.made_this_call():
            return original(tensor, hook)
        reason = _may_change_gradients(original)

        def watched(weight: torch.Tensor) -> Any:
            gradient = weight.grad
            if weight in self.optimizers.stepped_in_backward:
                with self.patcher.unobserved():
                    self.gradients.keep_before_hook(weight)
            result, changed = _call_and_compare(functools.partial(hook, weight), [gradient])
            if (changed or weight.grad is not gradient) and weight not in self.optimizers.stepped_in_backward:
                with self.patcher.unobserved():
                    self.doubts.cover(reason, weights_of(self.frameworks.shards(weight)))
            return result

        return original(tensor, watched)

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
        with self.patcher.unobserved():
            self.recorder.dataflow.mark_gradient(gradient, factors)
            given = gradient.clone() if factors.scale != 1 else None
        with self.recorder.script_hook():
            result, changed = _call_and_compare(functools.partial(hook.function, gradient), [gradient])
        if changed:
            hook.changes_gradient = True
            with self.patcher.unobserved():
                if not is_taped:
                    reason = f"the gradient hook from {hook.place} is on a tensor that was not taped"
                    self.doubts.cover_behind(reason, torch_internals.current_autograd_node())
                self.trials.after_call(hook, given, gradient if result is None else result, factors.scale)
        return result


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
