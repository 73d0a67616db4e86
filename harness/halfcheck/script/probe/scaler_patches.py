"""Wraps torch's GradScaler, to tell the watcher what a script does with it."""

from collections.abc import Callable
from typing import Any

import torch

from halfcheck.script.probe import places
from halfcheck.script.probe.autograd import setting
from halfcheck.script.probe.watcher import Watcher

Call = Callable[..., Any]


class ScalerPatches:
    """Wraps GradScaler, and each subclass as it comes into use."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._wrapped: set[type] = set()

    def wrap(self, kind: type) -> None:
        self._wrapped.add(kind)
        for name in vars(kind).keys() & {"__init__", "scale", "unscale_", "step", "update", "get_scale"}:
            self._watcher.wrap(kind, name, getattr(self, f"_{name.strip('_')}"))

    def _init(self, original: Call, scaler: Any, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        for kind in set(type(scaler).__mro__) - self._wrapped:
            if issubclass(kind, torch.amp.GradScaler):
                self.wrap(kind)

    def _scale(self, original: Call, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled():
            self._watcher.last_scaler = scaler
        with setting(self._watcher.recorder, scaling=True):
            return original(scaler, *args, **kwargs)

    def _unscale(self, original: Call, scaler: Any, optimizer: Any) -> None:
        watcher = self._watcher
        with watcher.aside():
            watcher.look()
        original(scaler, optimizer)
        with watcher.aside():
            tensors = [x for group in optimizer.param_groups for x in group["params"]]
            watcher.ledger.after_unscaling(tensors if scaler.is_enabled() else ())

    def _step(self, original: Call, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        with self._watcher.stepping(optimizer):
            if scaler.is_enabled():
                self._watcher.scaled_by(scaler)
            return original(scaler, optimizer, *args, **kwargs)

    def _update(self, original: Call, scaler: Any, new_scale: Any = None) -> None:
        original(scaler, new_scale)
        with self._watcher.aside():
            reader = self._watcher.reader(scaler)
            reader.last_scale, reader.set_by_hand = scaler.get_scale(), reader.set_by_hand or new_scale is not None

    def _get_scale(self, original: Call, scaler: Any) -> float:
        if not places.within(places.caller(), places.LIBRARIES):
            self._watcher.scale_read_since |= {"step", "pass"}
        return original(scaler)
