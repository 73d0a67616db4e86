"""Keeps a list of the script's loss scalers, and reads and drives torch's GradScaler and its subclasses."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from torch.amp import GradScaler

from halfcheck import torch_internals
from halfcheck.record.scaling import ScaleEffect, ScalerState, ScalerUpdate
from halfcheck.script.framework import LossScaler


class GradScalerReader(LossScaler):
    """Gives a GradScaler the interface that a framework's own scaler has."""

    def __init__(self, scaler: GradScaler, identity: int) -> None:
        self._scaler = weakref.proxy(scaler)
        self._name = type(scaler).__name__
        self._identity = identity
        self._is_set_by_hand = False
        self._scale_after_update: float | None = None
        self.updates: list[ScalerUpdate] = []
        """The updates that no record has yet."""
        self.overrides = 0
        """How often halfcheck has set the scale."""
        self._wanting_no_scale: set[object] = set()
        self._own_scale: float | None = None  # while the scale is set to 1

    @property
    def has_checked(self) -> bool:
        """The scaler has looked for overflows since its last update, so the next update is yet to come."""
        return bool(torch_internals.overflow_flags(self._scaler))

    @property
    def saw_overflow(self) -> bool:
        return any(flag.item() for flag in torch_internals.overflow_flags(self._scaler))

    def after_update(self, before: ScalerState, saw_overflow: bool, set_by_hand: bool) -> None:
        """Note the scale that `GradScaler.update` has left. Any other scale later on is the script's doing."""
        self._scale_after_update = self._scaler.get_scale()
        if set_by_hand:
            self._is_set_by_hand = True
        else:
            self.updates.append(ScalerUpdate(before, saw_overflow, self._scaler.get_scale()))
        self._override_scale()

    def want_no_scale(self, who: object, wanted: bool) -> None:
        """Have the scale set to 1 for as long as anyone wants that. It changes only where an update could change it."""
        self._wanting_no_scale.discard(who)
        if wanted:
            self._wanting_no_scale.add(who)
        if not self.has_checked:
            self._override_scale()

    def _override_scale(self) -> None:
        if self._wanting_no_scale:
            self._own_scale = self._own_scale or self._scaler.get_scale()
            scale = 1.0
        elif self._own_scale:
            scale, self._own_scale = self._own_scale, None
        else:
            return
        torch_internals.set_scale(self._scaler, scale)
        self._scale_after_update = scale
        self.overrides += 1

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
        self.effects: list[ScaleEffect] = []
        """Where the scale has been found to change a result since the last step."""
        self._readers: weakref.WeakKeyDictionary[GradScaler, GradScalerReader] = weakref.WeakKeyDictionary()
        self._identities = itertools.count()

    def reader(self, scaler: GradScaler | LossScaler) -> LossScaler:
        return self.grad_scaler_reader(scaler) if isinstance(scaler, GradScaler) else scaler

    def grad_scaler_reader(self, scaler: GradScaler) -> GradScalerReader:
        if scaler not in self._readers:
            self._readers[scaler] = GradScalerReader(scaler, next(self._identities))
        return self._readers[scaler]
