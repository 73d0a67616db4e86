"""Tapes the script's custom autograd functions and gradient hooks, which a dispatch mode does not see.

Both shape the gradient that the script means to have, so a replay calls them too. Those of a framework should leave
the gradient as it is, so a replay leaves them out, and shows it if they do not.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from halfcheck import torch_internals
from halfcheck.record.loop import Setup
from halfcheck.script.probe import callers
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.patcher import Call, Patcher
from halfcheck.script.probe.recorder import ScriptRecorder, is_plain
from halfcheck.tape import functions
from halfcheck.tape.tape import flat


class ScriptHook:
    """A gradient hook of the script. A replay calls the hook only if it has been seen to change a gradient."""

    def __init__(self, function: Call, on_change: Callable[[], None]) -> None:
        self.function = function
        self.changes_gradient = False
        self._on_change = on_change

    def __call__(self, gradient: torch.Tensor | None) -> Any:
        version = _version_of(gradient)
        result = self.function(gradient)
        replaced = result is not None and result is not gradient
        if replaced or _version_of(gradient) != version:
            self.changes_gradient = True
            self._on_change()
        return result


class CustomGradients:
    """The wrappers of `Tensor.register_hook` and `Function.apply`."""

    def __init__(self, *, patcher: Patcher, recorder: ScriptRecorder, frameworks: Frameworks, setup: Setup) -> None:
        self._patcher = patcher
        self._recorder = recorder
        self._frameworks = frameworks
        self._setup = setup

    def register_hook(self, original: Call, tensor: torch.Tensor, hook: Call) -> Any:
        if self._frameworks.made_this_call():
            return original(tensor, hook)
        is_taped = tensor.is_leaf or id(tensor) in self._recorder.values
        line = callers.source_line()

        def on_change() -> None:
            if not is_taped:
                self._setup.inconclusive.add(f"the gradient hook from {line} is on a tensor that was not taped")

        script_hook = ScriptHook(hook, on_change)
        if not tensor.is_leaf:  # the hooks of a leaf are read from it at each backward pass
            self._recorder.add_hook(tensor, script_hook)
        return original(tensor, script_hook)

    def apply(self, function_class: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        is_taping = recorder.is_started and not self._patcher.is_unobserved and not recorder.scope.in_backward
        if not is_taping or not (torch.is_grad_enabled() or recorder.recomputing):
            return torch_internals.call_unwrapped(function_class, *args, **kwargs)
        if functions.runs_layers(args):
            if functions.runs_layers(args[:1]):
                args = (_CheckpointedBlock(recorder, args[0]), *args[1:])
            with recorder.checkpointed_block():
                return torch_internals.call_unwrapped(function_class, *args, **kwargs)
        if self._frameworks.is_framework_module(function_class.__module__):
            with recorder.framework_function():
                return torch_internals.call_unwrapped(function_class, *args, **kwargs)
        with recorder.paused():
            for argument in flat((*args, *kwargs.values())):
                if torch.is_tensor(argument) and is_plain(argument):
                    recorder.track_input(argument)
        with recorder.custom_function():
            return functions.apply(recorder, function_class, args, kwargs)


class _CheckpointedBlock:
    """Stands for the layers that reentrant checkpointing runs, and tells the recorder of their `no_grad` sections."""

    def __init__(self, recorder: ScriptRecorder, block: Any) -> None:
        self._recorder = recorder
        self._block = block

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._recorder.scope.in_backward:
            return self._block(*args, **kwargs)
        with _reporting_no_grad(self._recorder):
            return self._block(*args, **kwargs)


@contextmanager
def _reporting_no_grad(recorder: ScriptRecorder) -> Iterator[None]:
    """Wrap `torch.no_grad`. Autograd is off in the whole block, so nothing else shows where such a section lies."""
    original_enter = torch.no_grad.__enter__
    original_exit = torch.no_grad.__exit__
    open_sections: list[ExitStack] = []

    def enter_section(context: Any) -> None:
        section = ExitStack()
        open_sections.append(section)
        if callers.calling_module() != "torch.utils.checkpoint":  # which begins a block within this one
            section.enter_context(recorder.no_grad_in_block())
        original_enter(context)

    def exit_section(context: Any, *error: Any) -> None:
        original_exit(context, *error)
        open_sections.pop().close()

    with mock.patch.multiple(torch.no_grad, __enter__=enter_section, __exit__=exit_section):
        yield


def _version_of(gradient: torch.Tensor | None) -> int | None:
    return None if gradient is None else torch_internals.version_of(gradient)
