"""Asks the frameworks that a script has imported, and falls back on what holds for plain PyTorch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from halfcheck.script.framework import Engine, Framework, Piece
from halfcheck.script.probe import places, updates
from halfcheck.spec.scenario import Optim

GROUP = "halfcheck.frameworks"
PLUMBING = ("torch.nn.parallel", "torch.autograd.graph", "torch.distributed.algorithms", "torch.utils.module_tracker")


class Frameworks:
    def __init__(self) -> None:
        self.loaded: list[Framework] = []

    def is_plumbing(self, module: str) -> bool:
        return places.within(module, PLUMBING) or any(places.within(module, each.plumbing) for each in self.loaded)

    def pieces(self, tensor: torch.Tensor) -> list[Piece]:
        return self._first("pieces", tensor) or [Piece.whole(tensor, tensor.shape)]

    def is_transient(self, weight: torch.Tensor) -> bool:
        return bool(self._first("is_transient", weight))

    def engine(self, optimizer: Optimizer) -> Engine | None:
        return self._first("engine", optimizer)

    def settings(self, optimizer: Optimizer, group: dict[str, Any]) -> Optim | None:
        return self._first("settings", optimizer, group) or updates.settings_of(optimizer, group)

    def state(self, optimizer: Optimizer, master: torch.Tensor) -> Mapping[str, Any]:
        own = self._first("state", optimizer, master) or optimizer.state.get(master)
        return own if isinstance(own, Mapping) else {}

    def gradient_factor(self, optimizer: Optimizer, kwargs: dict[str, Any]) -> float:
        factors = (each.gradient_factor(optimizer, kwargs) for each in self.loaded)
        return next((factor for factor in factors if factor is not None), 1.0)

    def orthogonalizes(self, optimizer: Optimizer, group: dict[str, Any]) -> bool:
        return bool(self._first("orthogonalizes", optimizer, group))

    def _first(self, question: str, *args: Any) -> Any:
        return next(filter(None, (getattr(each, question)(*args) for each in self.loaded)), None)
