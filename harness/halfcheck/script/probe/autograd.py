"""Tapes a script's custom functions and gradient hooks, and sees through those of its frameworks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.function import _SingleLevelFunction

from halfcheck.script.probe import places
from halfcheck.script.probe.recorder import ScriptRecorder, is_plain
from halfcheck.tape import functions
from halfcheck.tape.tape import flat

if TYPE_CHECKING:
    from halfcheck.script.probe.watcher import Watcher


class Hook:
    """A gradient hook of the script. One that only looks at gradients is not called again in replays."""

    def __init__(self, function: Callable[..., Any], on_change: Callable[[], None]) -> None:
        self.function, self.changes, self._on_change = function, False, on_change

    def __call__(self, gradient: torch.Tensor | None) -> Any:
        version = getattr(gradient, "_version", None)
        result = self.function(gradient)
        if (result is not None and result is not gradient) or version != getattr(gradient, "_version", None):
            self.changes = True
            self._on_change()
        return result


def register_hook(watcher: "Watcher", original: Callable[..., Any], tensor: torch.Tensor, hook: Any) -> Any:
    if watcher.is_plumbing(places.caller()):
        return original(tensor, hook)
    taped, where = tensor.is_leaf or id(tensor) in watcher.recorder.values, places.place()

    def on_change() -> None:
        if not taped:
            watcher.doubt(f"the gradient hook from {where} is on a tensor that was not taped")

    ours = Hook(hook, on_change)
    if not tensor.is_leaf:  # those of a leaf are read from it at each backward pass
        watcher.recorder.add_hook(tensor, ours)
    return original(tensor, ours)


def apply(watcher: "Watcher", kind: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `Function.apply`."""
    recorder, call = watcher.recorder, super(_SingleLevelFunction, kind).apply
    live = torch.is_grad_enabled() or recorder.recomputing
    if watcher.busy or recorder.in_backward or not (watcher.recording and live):
        return call(*args, **kwargs)
    if functions.runs_layers(args):
        watcher.reentrant = True
        block = _Block(recorder, args[0]) if functions.runs_layers(args[:1]) else args[0]
        with _recomputed(recorder):
            return call(block, *args[1:], **kwargs)
    if watcher.is_plumbing(kind.__module__):
        with _recomputed(recorder), setting(recorder, in_plumbing=True):
            return call(*args, **kwargs)
    with recorder.paused():
        for x in flat((*args, *kwargs.values())):
            if torch.is_tensor(x) and is_plain(x):
                recorder.meet(x)
    with setting(recorder, in_function=True):
        return functions.apply(recorder, kind, args, kwargs)


def _recomputed(recorder: ScriptRecorder) -> Any:
    """Tape what follows as if gradients were on, whether or not autograd will really compute them."""
    return setting(recorder, in_function=True, recomputing=True)


class _Block:
    """A checkpointed block. It runs with gradients off, so its own `no_grad` sections show only by their calls."""

    def __init__(self, recorder: ScriptRecorder, block: Any) -> None:
        self._recorder, self._block = recorder, block

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._recorder.in_backward:
            return self._block(*args, **kwargs)
        with _following_no_grad(self._recorder):
            return self._block(*args, **kwargs)


@contextmanager
def _following_no_grad(recorder: ScriptRecorder) -> Iterator[None]:
    enter, leave, outer = torch.no_grad.__enter__, torch.no_grad.__exit__, []

    def entering(context: Any) -> None:
        outer.append((recorder.in_function, recorder.recomputing))
        if places.caller() != "torch.utils.checkpoint":  # a block within this one
            recorder.in_function = recorder.recomputing = False
        enter(context)

    def leaving(context: Any, *error: Any) -> None:
        leave(context, *error)
        recorder.in_function, recorder.recomputing = outer.pop()

    with setting(torch.no_grad, __enter__=entering, __exit__=leaving):
        yield


@contextmanager
def setting(owner: Any, **values: Any) -> Iterator[None]:
    """Give attributes other values for a while."""
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)
