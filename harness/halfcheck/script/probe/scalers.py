"""Reads and drives torch's GradScaler and its subclasses."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from halfcheck.record.step import ScalerState
from halfcheck.script.framework import LossScaler


class TorchScaler(LossScaler):
    def __init__(self, scaler: torch.amp.GradScaler, identity: int) -> None:
        self.set_by_hand = False
        self.last_scale: float | None = None
        """The scale as the last update left it."""
        self._scaler, self._name, self._identity = weakref.proxy(scaler), type(scaler).__name__, identity

    def read(self) -> ScalerState:
        state = self._scaler.state_dict()
        self.set_by_hand |= self.last_scale not in (None, state["scale"])
        return ScalerState(
            name=self._name,
            scale=state["scale"],
            interval=None if self.set_by_hand else state["growth_interval"],
            clean=state["_growth_tracker"],
            growth=state["growth_factor"],
            backoff=state["backoff_factor"],
            identity=self._identity,
        )

    @contextmanager
    def hastened(self) -> Iterator[None]:
        if (tracker := self._scaler._growth_tracker) is not None:
            tracker.fill_(self._scaler.get_growth_interval() - 1)
        yield
