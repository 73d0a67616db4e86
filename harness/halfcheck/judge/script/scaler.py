"""The checks on skipped steps and on the loss scale."""

import math
from collections.abc import Iterator

from halfcheck.judge.script.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.spec.state_kinds import MASTER


def skips_are_right(facts: Facts) -> Iterator[Finding]:
    first = facts.first
    changed = next((record.changed for record in facts.records if record.changed), None)
    if first.skipped and changed:
        kind, name = changed
        fresh = kind != MASTER and all(each.skipped for each in facts.earlier)
        message = f"the step at {first.place} was skipped, yet its {kind} changed"
        yield facts.finding("skip", "state_created" if fresh else "state_moved", message, name)
    elif first.skipped and not (facts.findings or first.edit or facts.may_skip):
        message = f"the step at {first.place} was skipped, though nothing in it comes near overflow"
        yield facts.finding("skip", "healthy_skipped", message)
    elif first.scaler and facts.spoiled and not facts.findings and facts.may_skip:
        kind, name = facts.spoiled
        message = f"the gradient was not finite, yet the step at {first.place} was taken: its {kind} is now not finite"
        fix = "" if first.managed else ". Only scaler.step(optimizer) skips such a step"
        yield facts.finding("skip", "not_skipped", message + fix, name)


def scheduler_holds_on_a_skip(facts: Facts) -> Iterator[Finding]:
    for last in facts.earlier[-1:]:
        moved = [group.lr for group in last.groups] != [group.lr for group in facts.first.groups]
        if last.skipped and last.says_skipped is False and moved:
            message = f"the framework took the skipped step {facts.number - 1} for taken, so the scheduler advanced"
            yield facts.finding("schedule", "advanced_on_skip", message)


def scale_follows_the_steps(facts: Facts) -> Iterator[Finding]:
    if not facts.earlier or not (before := facts.earlier[-1].scaler) or not (now := facts.first.scaler):
        return
    last, steps = facts.earlier[-1], [records[0] for records in facts.history]
    if len(scalers := {each.scaler.identity for each in (*facts.earlier[-2:], facts.first) if each.scaler}) == 3:
        message = f"each step at {facts.first.place} has a new scaler, which forgets every overflow. Make it once"
        yield facts.finding("scaler", "not_lowered", message)
    sharing = [each for each in steps if each.scaler and each.scaler.identity == now.identity]
    # Other optimizers read a shared scaler halfway through an iteration, before it has been updated.
    if len(scalers) > 1 or not (before.interval and now.interval) or sharing[0].optimizer != last.optimizer:
        return
    others = [each for each in sharing if each.optimizer != last.optimizer]
    since = len(steps) - max(at for at, each in enumerate(steps) if each is last)
    if last.skipped:
        due = before.scale if before.patience > 1 else max(before.scale * before.backoff, before.floor)
        allowed, name = [due], "not_lowered" if now.scale >= before.scale else "wrong_backoff"
    elif last.provoked == "growth":
        allowed, name = [before.scale * before.growth], "not_grown" if now.scale == before.scale else "wrong_growth"
    else:
        near = before.clean + since + 1 >= before.interval
        allowed = [before.scale * before.growth**times for times in range(since + 1 if near else 1)]
        name = "grew_early" if now.scale > before.scale else "wrong_backoff"
    excused = any(each.skipped for each in others[-2 * since :]) and now.scale <= before.scale
    if not (excused or any(math.isclose(now.scale, each, rel_tol=1e-6) for each in allowed)):
        event = "an overflow" if last.skipped else "a clean step"
        message = f"after {event} the scale went from {before.scale:g} to {now.scale:g}, expected {allowed[0]:g}"
        held = last.skipped and now.scale == before.scale
        yield Finding("scaler", (name,), facts.number - 1, message, as_if="scale_held" if held else None)
