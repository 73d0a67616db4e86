"""The checks that hold the loss scale to the state machine in `spec.scaler`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from halfcheck.judge.facts import Facts, PastStep
from halfcheck.judge.verdict import Finding
from halfcheck.record.scaling import ScalerState, ScalerUpdate
from halfcheck.spec.expectations import Expectations
from halfcheck.spec.scaler import ScalerModel
from halfcheck.spec.scenario import Scaling

SIGNATURES = ["grew_early", "not_grown", "wrong_growth", "not_lowered", "wrong_backoff"]


@dataclass(frozen=True, kw_only=True)
class ScaleMove:
    """What became of the scale after one step, and what may have."""

    step: int
    overflow: bool
    before: ScalerModel
    allowed: list[float]
    """The scales that the rule allows, the likeliest first."""
    observed: float


def is_declared(facts: Facts) -> bool:
    return facts.expected.scaler is not None


def can_be_followed(facts: Facts) -> bool:
    has_scaler = is_declared(facts) or facts.first.scale.state is not None
    bypassed = facts.first.loop is not None and facts.found("not_unscaled")
    return has_scaler and not bypassed and not facts.first_non_finite


def scale_starts_as_set(facts: Facts) -> Iterator[Finding]:
    declared, observed = facts.expected.scaler, facts.first.scale.after
    assert declared
    if observed != declared.scale and not (observed is None and declared.settings.mode == "off"):
        yield facts.finding("wrong_start", f"the scale starts at {observed}, expected {declared.scale}")


def scale_stops_at_the_floor(facts: Facts) -> Iterator[Finding]:
    error = floor_error(facts.expected, facts.history)
    if error is not None and facts.fp32.must_skip:
        yield facts.finding("floor_passed", f"an overflow at the floor should have raised {error!r}")


def scale_follows_the_rule(facts: Facts) -> Iterator[Finding]:
    if _has_a_new_scaler_each_step(facts):
        message = f"each step{facts.at_place} has a new scaler, which forgets every overflow. Make it once"
        yield facts.finding("not_lowered", message)
    if is_declared(facts):
        moves = [_declared_move(facts)]
    elif facts.first.loop and not facts.loop.has_engine:
        moves = [_move_of(update, facts.number) for update in facts.loop.scaler_updates if update.before.interval]
    else:
        moves = list(_move_by_counters(facts))
    for move in moves:
        # A scale may be kept in an fp32 tensor.
        if not any(math.isclose(move.observed, each, rel_tol=1e-6) for each in move.allowed):
            yield _wrong_move(facts, move)


def scaler_hears_of_each_overflow(facts: Facts) -> Iterator[Finding]:
    """However a script leaves out a step that overflows, its scaler has to be updated with that overflow."""
    loop, now = facts.loop, facts.first.scale.state
    is_mixed_up = any("wrong_scaler" in each.signature for each in (*facts.earlier_findings, *facts.findings))
    if loop.has_engine or not (now and now.interval) or len(_recent_scalers(facts)) > 1 or is_mixed_up:
        return
    yield from _hidden_overflow(facts)
    if any(update.saw_overflow for update in loop.scaler_updates):
        return
    for place, scale in _overflows_before(facts):
        if now.scale >= scale:
            message = (
                f"the backward pass at {place} overflowed and the step was left out, but the scale stays at {scale:g}, "
                "so later steps will overflow too. Call scaler.step(optimizer) and scaler.update() on such a step too"
            )
            yield facts.finding("not_lowered", message)


def _hidden_overflow(facts: Facts) -> Iterator[Finding]:
    """A clamp takes a provoked infinity away, but lets the NaNs of a real overflow through, so that does not count."""
    loop = facts.loop
    if not facts.applied_an_overflow or loop.provoked == "overflow" or facts.is_repeated:
        return
    if loop.edit.scaled if loop.edit else loop.clips[0].scale != 1:
        place = loop.edit.place if loop.edit else loop.clips[0].place
        where = f"at {place}" if place else f"before the step at {loop.place}"
        message = (
            f"the script makes the gradient finite {where}, before the scaler has checked it. So a step that overflows "
            "is taken, and the scale only ever grows. Call scaler.unscale_(optimizer) first"
        )
        yield facts.finding("not_lowered", message)


def _overflows_before(facts: Facts) -> Iterator[tuple[str, float]]:
    """Yield the place and the scale of each overflow that the scaler should have heard of before this step."""
    if facts.loop.is_stuck or not facts.skipped:  # or else this step's own update is still to come
        for loop in filter(None, (record.loop for record in facts.records)):
            yield from ((each.place, each.scale) for each in loop.dropped_overflows if each.was_cleared)
    last = facts.earlier[-1].first if facts.earlier else None
    was_overridden = last and last.loop and last.loop.scale_overrides != facts.loop.scale_overrides
    if last and last.update.skipped and last.passes and not was_overridden:
        yield last.passes[-1].place, last.loss_scale


def _wrong_move(facts: Facts, move: ScaleMove) -> Finding:
    before, observed = move.before.scale, move.observed
    as_if = None
    if move.overflow:
        signature = "not_lowered" if observed >= before else "wrong_backoff"
        if observed == before:
            as_if = "scale_held"
    else:
        signature = {before: "not_grown", before * move.before.growth: "grew_early"}.get(observed, "wrong_growth")
        if _is_updated_per_group(facts):
            as_if = "update_per_group"
    event = "an overflow" if move.overflow else "a clean step"
    message = f"after {event} the scale went from {before:g} to {observed:g}, expected {move.allowed[0]:g}"
    return facts.finding(signature, message, step=move.step, as_if=as_if)


def floor_error(expected: Expectations, history: Sequence[PastStep]) -> str | None:
    """Return part of the message that the framework has declared it will raise if the next step overflows."""
    if expected.scaler and history and _possible_states(expected.scaler, history)[0].exhausted:
        return expected.scaler.policy.floor_error
    return None


def scale_after(expected: Expectations, steps: Sequence[PastStep]) -> float | None:
    """Return the scale that the declared scaler would have after these steps, had it started just before them."""
    if (state := expected.scaler) is None:
        return None
    for past in steps:
        state = state.after(past.overflowed)
    return state.scale


def _declared_move(facts: Facts) -> ScaleMove:
    """Follow a declared scaler, whose counters are hidden, from the start of training through this step."""
    assert facts.expected.scaler
    states = _possible_states(facts.expected.scaler, facts.history)
    return ScaleMove(
        step=facts.number,
        overflow=facts.overflowed,
        before=states[0],
        allowed=[state.after(facts.overflowed).scale for state in states],
        observed=_or_one(facts.first.scale.after),
    )


def _possible_states(start: ScalerModel, history: Sequence[PastStep]) -> list[ScalerModel]:
    """Return the states that the scaler can be in after these steps, of which the first is step 0. Likeliest first.

    After a wrong scale its hidden counters are in doubt. Following every way to read that step keeps one
    fault from showing as several.
    """
    states = [replace(start, scale=history[0].first.scale.after or start.scale)]
    for past in history[1:]:
        observed = _or_one(past.first.scale.after)
        if past.scaler_restarted:
            states = [replace(start, scale=observed)]
            continue
        fitting = [now for was in states if (now := was.after(past.overflowed)).scale == observed]
        doubtful = (now for was in states for now in (was.after(past.overflowed), was.after(not past.overflowed), was))
        states = fitting or list(dict.fromkeys(replace(now, scale=observed) for now in doubtful))
    return states


def _move_of(update: ScalerUpdate, step: int) -> ScaleMove:
    """Feed the state machine with what a GradScaler itself saw."""
    before = _model_of(update.before)
    allowed = [before.after(update.saw_overflow).scale]
    return ScaleMove(step=step, overflow=update.saw_overflow, before=before, allowed=allowed, observed=update.after)


def _move_by_counters(facts: Facts) -> Iterator[ScaleMove]:
    """Follow an engine's scaler from the counters that the last step found."""
    last = facts.earlier[-1] if facts.earlier else None
    was, now = last and last.first.scale.state, facts.first.scale.state
    if not (last and was and now and was.interval and now.interval) or len(_recent_scalers(facts)) > 1:
        return
    before = _model_of(was)
    if last.overflowed:
        allowed = [before.after(overflow=True).scale]
    elif last.first.loop and last.first.loop.provoked == "growth":
        allowed = [replace(before, clean=was.interval - 1).after(overflow=False).scale]
    else:  # frameworks differ by one in how they count clean steps
        states = (before, replace(before, clean=before.clean + 1))
        allowed = [before.scale, *(state.after(overflow=False).scale for state in states)]
    yield ScaleMove(
        step=last.first.number, overflow=last.overflowed, before=before, allowed=allowed, observed=now.scale
    )


def _model_of(state: ScalerState) -> ScalerModel:
    assert state.interval
    return ScalerModel(
        settings=Scaling(interval=state.interval, floor=state.floor),
        growth=state.growth,
        backoff=state.backoff,
        scale=state.scale,
        clean=state.clean,
        patience=state.patience,
    )


def _recent_scalers(facts: Facts) -> set[int]:
    """Return the identities of the scalers in this optimizer's last three steps."""
    states = (records[0].scale.state for records in facts.steps[-3:])
    return {state.identity for state in states if state}


def _has_a_new_scaler_each_step(facts: Facts) -> bool:
    return len(_recent_scalers(facts)) == 3


def _is_updated_per_group(facts: Facts) -> bool:
    """Tell whether every scale so far is that of a scaler which counts a clean step once for each parameter group."""
    groups = len(facts.expected.groups)
    if facts.expected.scaler is None or groups < 2:
        return False
    states = {facts.expected.scaler}
    steps = [(past.overflowed, past.first) for past in facts.earlier] + [(facts.overflowed, facts.first)]
    for overflowed, record in steps:
        if overflowed:
            states |= {state.after(overflow=True) for state in states}
        else:
            for _ in range(groups):
                states = {state.after(overflow=False) for state in states}
        states = {state for state in states if state.scale == record.scale.after}
    return bool(states)


def _or_one(scale: float | None) -> float:
    return 1.0 if scale is None else scale
