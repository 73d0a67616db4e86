"""The contexts through which the probe's wrappers tell the recorder what the script is in the middle of."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from halfcheck.script.probe.dataflow import Carried
from halfcheck.tape.recorder import Recorder


@dataclass(frozen=True)
class Scope:
    """What the script is in the middle of. Only the contexts of `ScopedRecorder` change the scope."""

    in_backward: bool = False
    in_custom_function: bool = False
    """Autograd is off because a custom function's forward pass is running, but its operators still count."""
    in_framework_function: bool = False
    in_function_body: bool = False
    """The innermost custom function has a backward pass of its own, unlike a checkpointed block."""
    in_scaler: bool = False
    compiled_at: str | None = None
    """The place of the compiled graph whose eager twin is running."""
    running_pass: Carried | None = None
    """The factors on the gradients of the backward pass that is running, also while it calls a hook of the script."""
    on_operator: Callable[[Any, list[torch.Tensor], Any], None] | None = None
    """Is told of each operator, with its tensors and its result."""


class ScopedRecorder(Recorder):
    """A recorder that knows its `scope`."""

    scope = Scope()

    @contextmanager
    def backward_pass(self, factors: Carried) -> Iterator[None]:
        """Tape nothing, since autograd is running."""
        with self.paused(), self._scoped(in_backward=True, running_pass=factors):
            yield

    @contextmanager
    def script_hook(self) -> Iterator[None]:
        """Tape again within a backward pass, since a hook may run forward and backward passes of its own."""
        was_paused, self._paused = self._paused, False
        try:
            with self._scoped(in_backward=False):
                yield
        finally:
            self._paused = was_paused

    def reporting_to(self, on_operator: Callable[[Any, list[torch.Tensor], Any], None]) -> AbstractContextManager[None]:
        return self._scoped(on_operator=on_operator)

    def scaling_loss(self) -> AbstractContextManager[None]:
        """Take each factor in this context for the loss scale."""
        return self._scoped(in_scaler=True)

    def compiled_graph(self, place: str) -> AbstractContextManager[None]:
        return self._scoped(compiled_at=place)

    def custom_function(self) -> AbstractContextManager[None]:
        """Tape operators although autograd is off, as it is inside a custom function."""
        return self._scoped(in_custom_function=True, in_function_body=True)

    @contextmanager
    def checkpointed_block(self) -> Iterator[None]:
        """Tape operators as differentiable, since the backward pass will run them again with autograd on."""
        with self._scoped(in_custom_function=True, in_function_body=False), self.recomputation(True):
            yield

    @contextmanager
    def no_grad_in_block(self) -> Iterator[None]:
        """Suspend `checkpointed_block`, for a section that will have autograd off when it is run again too."""
        with self._scoped(in_custom_function=False), self.recomputation(False):
            yield

    @contextmanager
    def framework_function(self) -> Iterator[None]:
        """Tape the operators inside a framework's custom function, whose backward pass should be their derivative."""
        with self.custom_function(), self._scoped(in_framework_function=True), self.recomputation(True):
            yield

    @contextmanager
    def _scoped(self, **changes: Any) -> Iterator[None]:
        outer = self.scope
        self.scope = replace(outer, **changes)
        try:
            yield
        finally:
            self.scope = outer
