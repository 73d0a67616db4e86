"""The checks on skipped steps: an overflow is skipped, nothing else is, and a skip leaves the state alone."""

from collections.abc import Iterator

from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding


def overflows_are_skipped(facts: Facts) -> Iterator[Finding]:
    if facts.found_in("gradient") or facts.has_bypassed_scaler or not facts.took_an_overflow:
        return  # a script that bypasses its scaler has been told so already
    change = facts.first_non_finite or facts.first_change
    assert change
    result = "is now not finite" if facts.first_non_finite else "changed"
    message = f"the gradient was not finite, yet the step{facts.at_place} was taken: its {change.kind} {result}"
    if facts.first.loop and not facts.loop.has_engine:
        message += ". Only scaler.step(optimizer) skips such a step"
    yield facts.finding("not_skipped", message, change.weight, rank=0, tags=(change.kind,))


def skips_leave_the_state_alone(facts: Facts) -> Iterator[Finding]:
    change = facts.first_change
    if not (facts.skipped and change):
        return
    if _skip_is_certain(facts):
        result = "was created and is not zero" if change.is_new else "changed"
        message = f"the step{facts.at_place} was skipped, yet its {change.kind} {result}"
    else:
        message = f"the step left the weights alone, but filled a new {change.kind} with values that are not zero"
    signature = "state_created" if change.is_new else "state_moved"
    yield facts.finding(signature, message, change.weight, rank=0, tags=(change.kind,))


def skips_have_a_reason_and_are_reported(facts: Facts) -> Iterator[Finding]:
    """A step may be skipped only if half precision could have overflowed in it."""
    if not facts.skipped or facts.first_change:
        return
    if facts.found_in("gradient") or (facts.first.loop and _is_not_the_replayed(facts)):
        return  # the gradient was not the replayed one, so it may have overflowed where that does not
    if not facts.may_skip:
        if _skip_is_certain(facts):
            message = f"the step{facts.at_place} was skipped, though nothing in it comes near overflow"
            yield facts.finding("healthy_skipped", message, rank=0)
        else:
            message = "the step was healthy and not reported as skipped, yet it changed nothing"
            yield facts.finding("not_taken", message, rank=0)
    elif facts.first.update.reported_skipped is False and not _was_clipped_to_zero(facts):
        message = f"the step{facts.at_place} was skipped, but the framework says that it was taken"
        yield facts.finding("unreported", message, rank=0)


def some_step_is_taken(facts: Facts) -> Iterator[Finding]:
    scale = facts.first.scale.before
    if scale is not None and scale < 1 and all(records[0].update.skipped for records in facts.steps):
        message = (
            f"every step{facts.at_place} is skipped, down to a scale of {scale:g}: the forward pass overflows fp16 "
            "where fp32 does not. Use bf16, or keep the layer that overflows in fp32"
        )
        yield facts.finding("always_skipped", message, step=None)


def _is_not_the_replayed(facts: Facts) -> bool:
    """The script has changed the gradient, or has cleared it and left the step out by itself."""
    dropped = any(record.loop and record.loop.dropped_overflows for record in facts.records)
    return bool(facts.loop.edit or facts.loop.doubts or facts.is_repeated or dropped)


def _skip_is_certain(facts: Facts) -> bool:
    """In a script the skip itself is seen. The suite has only the framework's word, and infers the rest."""
    return bool(facts.first.loop or facts.first.update.reported_skipped)


def _was_clipped_to_zero(facts: Facts) -> bool:
    """Where only the norm overflows, a step that changes nothing may well have been taken."""
    return not facts.has_injected_inf and facts.fp32.norm_overflows and not facts.fp32.must_skip
