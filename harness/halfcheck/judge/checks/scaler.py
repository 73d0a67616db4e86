"""The loss scale as a pure state machine, and the check that holds a strategy to it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

from halfcheck.judge.facts import Facts, Past
from halfcheck.judge.verdict import Finding
from halfcheck.spec.case import Case
from halfcheck.spec.policy import ScalerPolicy
from halfcheck.spec.scenario import Scaling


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


def starts_as_set(facts: Facts) -> Iterator[Finding]:
    scaler, observed = _start(facts.case), facts.after.first.scale
    if observed != scaler.scale and not (observed is None and scaler.settings.mode == "off"):
        yield Finding("scaler", ("wrong_start",), 0, f"the scale starts at {observed}, expected {scaler.scale}")


def stops_at_the_floor(facts: Facts) -> Iterator[Finding]:
    if (error := floor_error(facts.case, facts.history)) is not None and facts.must_skip:
        yield Finding(
            "scaler", ("floor_passed",), facts.number, f"an overflow at the floor should have raised {error!r}"
        )


def follows_the_policy(facts: Facts) -> Iterator[Finding]:
    states, overflow = _possible_states(facts.case, facts.history), facts.skipped
    observed = 1.0 if facts.after.first.scale is None else facts.after.first.scale
    if any(state.after(overflow).scale == observed for state in states):
        return
    before, wanted = states[0].scale, states[0].after(overflow).scale
    if overflow:
        name = "not_lowered" if observed >= before else "wrong_backoff"
    else:
        name = "not_grown" if observed == before else "grew_early" if observed == 2 * before else "wrong_growth"
    event = "an overflow" if overflow else "a clean step"
    message = f"after {event} the scale went from {before:g} to {observed:g}, expected {wanted:g}"
    held = overflow and observed == before
    as_if = "scale_held" if held else "update_per_group" if not overflow and _updates_per_group(facts) else None
    yield Finding("scaler", (name,), facts.number, message, as_if=as_if)


def scale_of_a_new_scaler(case: Case, since: tuple[Past, ...]) -> float | None:
    """Return the scale that a scaler would have after these steps, had it started before them."""
    return reduce(Scaler.after, (past.skipped for past in since), _start(case)).scale if case.policy.scaler else None


def _updates_per_group(facts: Facts) -> bool:
    """Tell whether every scale so far is that of a scaler which counts a clean step once for each group."""
    states = {_start(facts.case)}
    for past in (*facts.history[1:], Past(facts.skipped, facts.after.first.scale, [], None)):
        if past.skipped:
            states |= {state.after(True) for state in states}
        else:
            states = {reduce(Scaler.after, [False] * len(facts.groups), state) for state in states}
        states = {state for state in states if state.scale == past.scale}
    return bool(states) and len(facts.groups) > 1


def floor_error(case: Case, history: tuple[Past, ...]) -> str | None:
    """Return part of the message that the framework has declared it will raise if the next step overflows."""
    if case.policy.scaler and history and _possible_states(case, history)[0].exhausted:
        return case.policy.scaler.floor_error
    return None


def _start(case: Case) -> Scaler:
    assert case.policy.scaler
    return Scaler.start(case.scenario.scaling, case.policy.scaler)


def _possible_states(case: Case, history: tuple[Past, ...]) -> list[Scaler]:
    """Return the states that the scaler can be in after these steps, likeliest first.

    After a wrong scale its hidden counters are in doubt. Following every way to read that step keeps one
    fault from showing as several.
    """
    first = _start(case)
    states = [replace(first, scale=history[0].scale or first.scale)]
    for past in history[1:]:
        observed = 1.0 if past.scale is None else past.scale
        if past.new_scaler:
            states = [replace(first, scale=observed)]
            continue
        fitting = [now for was in states if (now := was.after(past.skipped)).scale == observed]
        doubtful = (now for was in states for now in (was.after(past.skipped), was.after(not past.skipped), was))
        states = fitting or list(dict.fromkeys(replace(now, scale=observed) for now in doubtful))
    return states
