"""Loads a plug-in for each framework that the script imports, and puts the probe's questions to those plug-ins."""

import importlib.metadata
import traceback
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from halfcheck import torch_internals
from halfcheck.script.framework import Engine, Framework, Shard, Watch
from halfcheck.script.probe import callers, updates
from halfcheck.script.probe.parallel import dtensors
from halfcheck.spec.scenario import Optim

GROUP = "halfcheck.frameworks"
# These parts of torch count as a framework's modules, and need no plug-in.
TORCH_FRAMEWORK_MODULES = (
    "torch.nn.parallel",
    "torch.autograd.graph",
    "torch.distributed.algorithms",
    "torch.utils.module_tracker",
)

Answer = TypeVar("Answer")


class Frameworks:
    """The loaded plug-ins. Each question gets the first plug-in's answer, or else what holds for plain PyTorch.

    `halfcheck.Framework` documents the questions.
    """

    def __init__(self) -> None:
        self._loaded: list[Framework] = []

    def load_for(self, module: ModuleType, watch: Watch) -> dict[str, str]:
        """Load and attach the plug-ins for a module. Return the versions of the packages that they name."""
        versions = {}
        for point in importlib.metadata.entry_points(group=GROUP, name=module.__name__):
            try:
                framework: Framework = point.load()()
                framework.attach(watch, module)
            except Exception:
                watch.cannot_follow(f"{point.value} cannot attach to {point.name}\n{traceback.format_exc()}")
            self._loaded.append(framework)
            for package in framework.packages:
                with suppress(importlib.metadata.PackageNotFoundError):
                    versions[package] = importlib.metadata.version(package)
        return versions

    def is_framework_module(self, module: str) -> bool:
        """Tell whether a module's hooks, autograd functions and loss factors are a framework's, not the script's."""
        if callers.is_within(module, TORCH_FRAMEWORK_MODULES):
            return True
        return any(callers.is_within(module, framework.plumbing) for framework in self._loaded)

    def made_this_call(self) -> bool:
        """Tell whether a framework, and not the script, called the wrapped function that is running."""
        return self.is_framework_module(callers.calling_module())

    def shards(self, tensor: torch.Tensor) -> list[Shard]:
        shards = _first(framework.pieces(tensor) for framework in self._loaded)
        shards = shards or [Shard.whole(tensor, tensor.shape)]
        if torch_internals.is_dtensor(tensor) and shards[0].length == tensor.numel():
            return [dtensors.narrowed(shards[0], tensor)]
        return shards

    def is_transient(self, weight: torch.Tensor) -> bool:
        return any(framework.is_transient(weight) for framework in self._loaded)

    def rank_divisors(self) -> dict[Hashable, float]:
        return {weight: divisor for each in self._loaded for weight, divisor in each.rank_divisors().items()}

    def engine(self, optimizer: Optimizer) -> Engine | None:
        return _first(framework.engine(optimizer) for framework in self._loaded)

    def settings(self, optimizer: Optimizer, group: dict[str, Any]) -> Optim | None:
        settings = _first(framework.settings(optimizer, group) for framework in self._loaded)
        return settings or updates.settings_of(optimizer, group)

    def state(self, optimizer: Optimizer, master: torch.Tensor) -> Mapping[str, Any]:
        state = _first(framework.state(optimizer, master) for framework in self._loaded) or optimizer.state.get(master)
        return state if isinstance(state, Mapping) else {}

    def gradient_factor(self, optimizer: Optimizer, kwargs: dict[str, Any]) -> float:
        for framework in self._loaded:
            factor = framework.gradient_factor(optimizer, kwargs)
            if factor is not None:
                return factor
        return 1.0

    def orthogonalizes(self, optimizer: Optimizer, group: dict[str, Any]) -> bool:
        return any(framework.orthogonalizes(optimizer, group) for framework in self._loaded)


def _first(answers: Iterable[Answer | None]) -> Answer | None:
    return next((answer for answer in answers if answer), None)
