"""Finds the hooks of a LightningModule that never run when it is given as a workload."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def uncalled(model: nn.Module) -> Iterator[set[str]]:
    """Yield the names of the hooks that the model's classes define. Those that are called in the block drop out."""
    hooks = [(module, name) for module in model.modules() for name in _own_hooks(module) if name not in vars(module)]
    names = {name for _, name in hooks}

    def watched(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            names.discard(name)
            return method(*args, **kwargs)

        return call

    for module, name in hooks:
        vars(module)[name] = watched(name, getattr(module, name))
    try:
        yield names
    finally:
        for module, name in hooks:
            del vars(module)[name]


def _own_hooks(module: nn.Module) -> set[str]:
    # By name, since Lightning comes in two packages and the harness imports neither.
    base = next((kind for kind in reversed(type(module).__mro__) if kind.__name__ == "LightningModule"), None)
    own = [kind for kind in type(module).__mro__ if base and kind not in base.__mro__]
    methods = {name for kind in own for name, value in vars(kind).items() if inspect.isfunction(value)}
    return {name for name in methods if hasattr(base, name) and not hasattr(nn.Module, name)}
