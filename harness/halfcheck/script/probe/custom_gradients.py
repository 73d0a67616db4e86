"""Tapes the script's custom autograd functions, which a dispatch mode does not see.

Such a function shapes the gradient that the script means to have, so a replay calls it too. That of a framework should
leave the gradient as it is, so a replay leaves it out, and shows it if it does not.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from halfcheck import torch_internals
from halfcheck.script.probe import callers
from halfcheck.script.probe.dataflow import is_plain
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.patcher import Call, Patcher
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.tape import functions
from halfcheck.tape.tape import flat


class CustomGradients:
    """The wrappers of `Function.apply` and `Tensor.as_subclass`, which add to autograd's graph without an operator."""

    def __init__(self, *, patcher: Patcher, recorder: ScriptRecorder, frameworks: Frameworks) -> None:
        self._patcher = patcher
        self._recorder = recorder
        self._frameworks = frameworks

    def as_subclass(self, original: Call, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """A subclass that only carries metadata gives each result a new tensor, with no operator behind it."""
        result = original(tensor, *args, **kwargs)
        if self._recorder.is_started:
            with self._patcher.unobserved():
                self._recorder.add_alias(tensor, result)
        return result

    def apply(self, function_class: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        is_taping = recorder.is_started and not self._patcher.is_unobserved and not recorder.scope.in_backward
        if not is_taping or not (torch.is_grad_enabled() or recorder.recomputing):
            return torch_internals.call_unwrapped(function_class, *args, **kwargs)
        module = function_class.__module__
        if callers.is_within(module, torch_internals.LAYOUT_MODULES):
            with recorder.paused():
                for argument in filter(torch_internals.is_dtensor, args):
                    recorder.track_input(argument)
            with recorder.framework_function():
                return torch_internals.call_unwrapped(function_class, *args, **kwargs)
        is_frameworks = self._frameworks.is_framework_module(module)
        may_run_layers = functions.is_handed_code(args)
        runs_layers = may_run_layers and (is_frameworks or functions.is_checkpoint(function_class, args))
        if functions.is_handed_code(args[:1]):
            args = (_CheckpointedBlock(recorder, args[0]), *args[1:])
        if runs_layers:
            with recorder.checkpointed_block():
                return torch_internals.call_unwrapped(function_class, *args, **kwargs)
        if is_frameworks:
            with recorder.framework_function():
                return torch_internals.call_unwrapped(function_class, *args, **kwargs)
        with recorder.paused():
            for argument in flat((*args, *kwargs.values())):
                if torch.is_tensor(argument) and is_plain(argument):
                    recorder.track_input(argument)
        with recorder.checkpointed_block() if may_run_layers else recorder.custom_function():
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
