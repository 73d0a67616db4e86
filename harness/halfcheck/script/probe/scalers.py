"""Keeps a list of the script's loss scalers, and reads and drives torch's GradScaler and its subclasses."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from torch.amp import GradScaler

from halfcheck import torch_internals
from halfcheck.record.step import ScalerState
from halfcheck.script.framework import LossScaler


class GradScalerReader(LossScaler):
    """Gives a GradScaler the interface that a framework's own scaler has."""

    def __init__(self, scaler: GradScaler, identity: int) -> None:
        self._scaler = weakref.proxy(scaler)
        self._name = type(scaler).__name__
        self._identity = identity
        self._is_set_by_hand = False
        self._scale_after_update: float | None = None

    def after_update(self, set_by_hand: bool) -> None:
        """Note the scale that `GradScaler.update` has left. Any other scale later on is the script's doing."""
        self._scale_after_update = self._scaler.get_scale()
        if set_by_hand:
            self._is_set_by_hand = True

    def read(self) -> ScalerState:
        state = self._scaler.state_dict()
        if self._scale_after_update not in (None, state["scale"]):
            self._is_set_by_hand = True
        return ScalerState(
            name=self._name,
            scale=state["scale"],
            interval=None if self._is_set_by_hand else state["growth_interval"],
            clean=torch_internals.clean_steps(state),
            growth=state["growth_factor"],
            backoff=state["backoff_factor"],
            identity=self._identity,
        )

    @contextmanager
    def hastened(self) -> Iterator[None]:
        """Force a growth, by making the present step the last clean one of the interval."""
        torch_internals.set_clean_steps(self._scaler, self._scaler.get_growth_interval() - 1)
        yield


class ScalerRegistry:
    """The script's GradScalers, and how it has used them lately."""

    def __init__(self) -> None:
        self.last_used: GradScaler | None = None
        """The scaler that last scaled a loss."""
        # A script that has asked for the scale may allow for it by hand, as in the limit of its clipping.
        self.scale_read_since_step = False
        self.scale_read_since_backward = False
        self._readers: weakref.WeakKeyDictionary[GradScaler, GradScalerReader] = weakref.WeakKeyDictionary()
        self._identities = itertools.count()

    def reader(self, scaler: GradScaler | LossScaler) -> LossScaler:
        return self.grad_scaler_reader(scaler) if isinstance(scaler, GradScaler) else scaler

    def grad_scaler_reader(self, scaler: GradScaler) -> GradScalerReader:
        if scaler not in self._readers:
            self._readers[scaler] = GradScalerReader(scaler, next(self._identities))
        return self._readers[scaler]

    def end_step(self) -> None:
        self.scale_read_since_step = False
        self.scale_read_since_backward = False
