"""The dynamic loss scale as a pure state machine.

An overflow multiplies the scale by `backoff`, once the scaler's patience is used up. After `interval` clean steps in
a row, the scale is multiplied by `growth`.
"""

import math
from dataclasses import dataclass, replace

from halfcheck.spec.policy import ScalerPolicy
from halfcheck.spec.scenario import Scaling


@dataclass(frozen=True, kw_only=True)
class ScalerModel:
    """A scaler's rule and its state. `after` returns the next state."""

    settings: Scaling
    policy: ScalerPolicy = ScalerPolicy()
    growth: float = 2.0
    backoff: float = 0.5
    scale: float
    clean: int = 0
    """The number of clean steps since the start or the last overflow."""
    patience: int = 1
    """The number of overflows up to and including the one that lowers the scale."""

    @classmethod
    def start(cls, settings: Scaling, policy: ScalerPolicy) -> "ScalerModel":
        scale = 1.0 if settings.mode == "off" else settings.initial
        return cls(settings=settings, policy=policy, scale=scale, patience=settings.hysteresis)

    @property
    def exhausted(self) -> bool:
        """The next overflow would have to take the scale below its floor."""
        return self.settings.mode == "dynamic" and self.patience == 1 and self.scale == self.settings.floor

    def after(self, overflow: bool) -> "ScalerModel":
        if self.settings.mode != "dynamic":
            return self
        return self._after_overflow() if overflow else self._after_clean_step()

    def _after_overflow(self) -> "ScalerModel":
        if self.patience > 1:
            return replace(self, clean=0, patience=self.patience - 1)
        return replace(self, clean=0, scale=max(self.scale * self.backoff, self.settings.floor or 0))

    def _after_clean_step(self) -> "ScalerModel":
        counted = self.clean if self.policy.grows_late else self.clean + 1
        grows = counted > 0 and counted % self.settings.interval == 0
        scale = min(self.scale * self.growth, self.policy.ceiling or math.inf) if grows else self.scale
        patience = self.settings.hysteresis if grows or self.settings.refill_hysteresis else self.patience
        return replace(self, clean=self.clean + 1, scale=scale, patience=patience)
