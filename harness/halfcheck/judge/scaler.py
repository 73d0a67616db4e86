"""The loss scale as a pure state machine, and the check that holds a strategy to it."""

from dataclasses import dataclass, replace

from halfcheck.judge.verdict import Finding
from halfcheck.policy import ScalerPolicy
from halfcheck.scenario import Scaling


@dataclass(frozen=True)
class Scaler:
    settings: Scaling
    policy: ScalerPolicy
    scale: float
    clean: int
    """Clean steps since the start or the last overflow."""
    patience: int
    """Overflows up to and including the one that lowers the scale."""

    @classmethod
    def start(cls, settings: Scaling, policy: ScalerPolicy) -> "Scaler":
        return cls(settings, policy, 1.0 if settings.mode == "off" else settings.initial, 0, settings.hysteresis)

    @property
    def exhausted(self) -> bool:
        """The next overflow would have to go below the floor."""
        return self.settings.mode == "dynamic" and self.patience == 1 and self.scale == self.settings.floor

    def after(self, overflow: bool) -> "Scaler":
        settings = self.settings
        if settings.mode != "dynamic":
            return self
        if overflow and self.patience > 1:
            return replace(self, clean=0, patience=self.patience - 1)
        if overflow:
            return replace(self, clean=0, scale=max(self.scale / 2, settings.floor or 0))
        counted = self.clean + 1 - self.policy.grows_late
        grows = counted > 0 and counted % settings.interval == 0
        return replace(
            self,
            clean=self.clean + 1,
            scale=min(self.scale * 2, self.policy.ceiling or float("inf")) if grows else self.scale,
            patience=settings.hysteresis if grows or settings.refill_hysteresis else self.patience,
        )


class ScalerCheck:
    def __init__(self, scaler: Scaler) -> None:
        # After a wrong scale the hidden counters are in doubt. Following each reading of that step
        # keeps one fault from showing as several.
        self._readings = [scaler]

    @property
    def scaler(self) -> Scaler:
        return self._readings[0]

    def start(self, step: int, observed: float | None) -> list[Finding]:
        wanted = self.scaler.scale
        if observed == wanted or (observed is None and self.scaler.settings.mode == "off"):
            return []
        self._readings = [replace(self.scaler, scale=observed or wanted)]
        return [Finding("scaler", ("wrong_start",), step, f"the scale starts at {observed}, expected {wanted}")]

    def step(self, step: int, overflow: bool, observed: float | None) -> list[Finding]:
        observed = 1.0 if observed is None else observed
        before, wanted = self.scaler.scale, self.scaler.after(overflow).scale
        if fitting := [now for was in self._readings if (now := was.after(overflow)).scale == observed]:
            self._readings = fitting
            return []
        readings = (now for was in self._readings for now in (was.after(overflow), was.after(not overflow), was))
        self._readings = list(dict.fromkeys(replace(now, scale=observed) for now in readings))
        if overflow:
            name = "not_lowered" if observed >= before else "wrong_backoff"
        else:
            name = "not_grown" if observed == before else "grew_early" if observed == 2 * before else "wrong_growth"
        event = "an overflow" if overflow else "a clean step"
        message = f"after {event} the scale went from {before:g} to {observed:g}, expected {wanted:g}"
        return [Finding("scaler", (name,), step, message)]
