"""The checks that the loss scale changes nothing, on the whole way from a script's loss to its optimizer.

Where that way consists of known calls, the scale that went in is held against the one that came out. Where the script
edits gradients by hand or may have read the scale, provoked steps repeat a gradient under a scale of 1.
"""

import math
from collections.abc import Iterator
from typing import Any

from halfcheck.judge.facts import Facts
from halfcheck.judge.repetitions import Runs
from halfcheck.judge.verdict import Finding
from halfcheck.record.loop import REPEATS, Clip, Loop
from halfcheck.record.passes import Unscaling
from halfcheck.record.step import StepRecord
from halfcheck.spec.objective import is_same_factor

SIGNATURES = ["not_unscaled", "unscaled_loss", "clipped_while_scaled", "scale_dependent"]
MISMATCHES = ["not_unscaled", "unscaled_loss", "growth", "backoff", "wrong_scaler"]
UNSCALE_FIRST = "Call scaler.unscale_(optimizer) first"
# Where the scale cannot be changed: a limit that allows for it is the scale times the usual one, never below this.
LOWEST_USUAL_LIMIT = 0.01
EFFECTS = {
    "hook": (
        "the hook from {place} works on a gradient that is still scaled by {scale}, and its result is {size} without "
        "the scale. Make that change after scaler.unscale_(optimizer)"
    ),
    "function": (
        "a custom function in the backward pass at {place} works on a gradient that is still scaled by {scale}, and "
        "its result is {size} under half that scale. Multiply its limits by scaler.get_scale()"
    ),
    "added_gradient": (
        "a custom function in the backward pass at {place} adds a gradient of its own without the loss scale, so that "
        "is divided by {scale} with the rest. Multiply it by scaler.get_scale()"
    ),
    "loss": (
        "the loss at {place} is computed from gradients that are still scaled by {scale}, and is {size} without the "
        "scale. Divide those by scaler.get_scale(), read anew in each step"
    ),
}


def passes_are_unscaled_by_their_scale(facts: Facts) -> Iterator[Finding]:
    loop = facts.loop
    if loop.has_engine or loop.provoked in REPEATS or (facts.skipped and not loop.unscaled) or loop.is_stuck:
        return
    for each in (each for backward in facts.first.passes for each in backward.unscalings):
        may_be_unscaled_by_hand = each.divisor == 1 and (loop.edit or loop.by_hand)
        may_hold_scale = each.scale == 1 and any(each.place in reason for reason in loop.doubts)
        is_right = math.isclose(each.scale, each.divisor, rel_tol=1e-6) and not each.partly_scaled
        if not (is_right or may_be_unscaled_by_hand or may_hold_scale):
            signature, message = _mismatch(each, loop)
            yield facts.finding(signature, message, ratio=None if each.partly_scaled else each.scale / each.divisor)


def hooks_and_losses_ignore_the_scale(facts: Facts) -> Iterator[Finding]:
    for effect in (effect for record in facts.records if record.loop for effect in record.loop.scale_effects):
        signature = "unscaled_loss" if effect.part == "added_gradient" else "scale_dependent"
        if effect.part == "hook" and effect.ratio < 1 / 2:
            signature = "clipped_while_scaled"
        size = f"{effect.ratio:.3g} times as large as" if f"{effect.ratio:.3g}" != "1" else "not the same as"
        message = EFFECTS[effect.part].format(place=effect.place, scale=f"{effect.scale:g}", size=size)
        yield facts.finding(signature, message, ratio=effect.ratio)


def clipping_comes_after_unscaling(facts: Facts) -> Iterator[Finding]:
    if facts.skipped or facts.found("not_unscaled"):
        return
    for clip in facts.loop.clips:
        if not clip.may_allow_for_scale and clip.scale != 1 and facts.loop.unscaled:
            yield _clipped_while_scaled(facts, clip, clip.scale, UNSCALE_FIRST)
        elif facts.loop.provoked == "repeat_unscaled" and facts.scale == 1 and not _is_explained(facts):
            yield from _limit_that_ignores_the_scale(clip, facts)


def clipping_comes_after_own_unscaling(facts: Facts) -> Iterator[Finding]:
    """A loss weight that the script takes out of the gradients again is a loss scale."""
    edit = facts.loop.edit
    scale = facts.first.passes[-1].loss.own_weight if facts.first.passes else 1.0
    if edit and is_same_factor(edit.factor * scale, 1):
        for clip in facts.loop.clips:
            if clip.before_any_edit and clip.limit < LOWEST_USUAL_LIMIT * scale:
                yield _clipped_while_scaled(facts, clip, scale, "Divide by the scale first")


def own_scale_comes_out_again(facts: Facts) -> Iterator[Finding]:
    """A script that scales its loss by hand divides the gradient by the same number, also when that changes."""
    last = facts.earlier[-1].first if facts.earlier else None
    if not (last and (was := own_scale(last)) and (now := own_scale(facts.first))):
        return
    factor, divisor = now
    ratio = (factor / divisor) / (was[0] / was[1])
    # The scale changes between two steps, so a step that still has the old factor has to have the old divisor.
    if factor == was[0] and len(last.passes) == len(facts.first.passes) and not is_same_factor(ratio, 1):
        message = (
            f"applied {ratio:.3g} of the true gradient: the loss at {facts.first.passes[-1].place} has the last step's "
            f"scale, and its gradient is divided by {divisor:g} in place of {was[1]:g}. Unscale before changing it"
        )
        yield facts.finding("growth" if ratio < 1 else "backoff", message, ratio=ratio)


def own_scale(record: StepRecord) -> tuple[float, float] | None:
    """Return the factor on an fp16 loss and the power of two that its gradient is divided by, if it has both."""
    edit = record.loop.edit if record.loop else None
    if not (edit and edit.is_scalar and record.passes and 0 < edit.factor < 1 and record.scale.state is None):
        return None
    factor, divisor = record.passes[-1].loss.own_weight, 2.0 ** round(-math.log2(edit.factor))
    is_scale = factor > len(record.passes) and math.isclose(edit.factor * divisor, 1, rel_tol=1e-6)
    return (factor, divisor) if is_scale and "fp16" in record.precision.computed_in else None


def repeated_gradient_ignores_the_scale(facts: Facts) -> Iterator[Finding]:
    runs = Runs.of(facts.records)
    if not runs or runs.outcome != "differs" or _is_explained(facts):
        return
    natural = next(past.first for past in reversed(facts.earlier) if past.first.is_natural)
    assert natural.loop
    scale, edit = runs.scales[0], natural.loop.edit
    if clip := next((clip for clip in natural.loop.clips if clip.scale != 1 and runs.ratio < 1), None):
        fix = UNSCALE_FIRST if natural.loop.unscaled else "Divide by the scale first"
        yield _clipped_while_scaled(facts, clip, scale, fix)
        return
    where = f"at {edit.place}, " if edit and edit.place else ""
    where += f"before the step at {natural.loop.place}"
    is_only_smaller = runs.ratio < 1 / 2
    if runs.ratio > math.sqrt(scale) and not natural.loop.unscaled:
        signature, cause = "not_unscaled", f"it is never unscaled {where}. Call scaler.step(optimizer)"
    elif edit and natural.loop.unscaled and is_same_factor(runs.ratio * scale, 1) and _is_fixed_factor(facts, natural):
        signature, cause = "unscaled_loss", f"the script divides it by the scale {where}, and so does the scaler"
    elif edit and edit.scaled and is_only_smaller:
        signature, cause = "clipped_while_scaled", f"the script cuts it {where}, while it is scaled. {UNSCALE_FIRST}"
    else:
        signature, cause = "scale_dependent", f"the script changes it {where}"
        cause += f", while it is scaled. {UNSCALE_FIRST}" if edit and edit.scaled else ""
    size = f"is {runs.ratio:.3g} times as large" if abs(runs.ratio - 1) > runs.turn else f"differs by {runs.turn:.1%}"
    message = f"under the loss scale of {scale:g}, the applied gradient {size}, against a scale of 1: {cause}"
    yield facts.finding(signature, message, step=natural.number, ratio=runs.ratio)


def untested_limits_allow_for_the_scale(facts: Facts) -> Iterator[Finding]:
    """If the run has ended before any repetition, only the size of a limit can show that it ignores the scale."""
    records = [records[0] for records in facts.steps]
    if _is_explained(facts) or any(record.loop and record.loop.repetition for record in records):
        return
    for record in records:
        for clip in record.loop.clips if record.loop and record.loop.unscaled and not record.update.skipped else ():
            if clip.scale != 1 and clip.may_allow_for_scale and clip.limit < LOWEST_USUAL_LIMIT * clip.scale:
                yield _clipped_while_scaled(facts, clip, clip.scale, UNSCALE_FIRST, step=record.number)


def _mismatch(each: Unscaling, loop: Loop) -> tuple[str, str]:
    """Return the signature and the message for a pass whose gradient is not divided by the scale that it holds."""
    scaled = f"the loss at {each.place} is scaled by {each.scale:g}"
    if each.divisor == 1 and loop.unscaled:
        fix = "Unscale once, after the last backward pass of the step"
        return "not_unscaled", f"{scaled}, and comes after scaler.unscale_, so its gradient is never unscaled. {fix}"
    if each.divisor == 1:
        return "not_unscaled", (
            f"{scaled}, and the step at {loop.place} bypasses the scaler, so the gradient is never unscaled. "
            "Call scaler.step(optimizer), and then scaler.update()"
        )
    if each.partly_scaled or each.scale == 1:
        return "unscaled_loss", (
            f"{'a term of the loss' if each.partly_scaled else 'the loss'} at {each.place} is never scaled, yet its "
            f"gradient is divided by the scale, {each.divisor:g}. Pass all of the loss through scaler.scale()"
        )
    applied = f"applied {each.scale / each.divisor:.3g} of the true gradient: {scaled}"
    if each.by_other_scaler:
        other = f"the step at {loop.place} has another scaler, which divides by {each.divisor:g}"
        return "wrong_scaler", f"{applied}, and {other}. Use one scaler for all losses that reach these weights"
    if math.isclose(each.scale, each.divisor**2):
        return "not_unscaled", f"{applied}, which is the scale twice over. Scale it once"
    if math.isclose(each.divisor, each.scale**2):
        return "unscaled_loss", f"{applied}, and its gradient is unscaled twice before the step at {loop.place}"
    return "growth" if each.divisor > each.scale else "backoff", (
        f"{applied}, and the scale has changed to {each.divisor:g} by the step at {loop.place}. Call scaler.update() "
        "once, after all steps that use this gradient"
    )


def _limit_that_ignores_the_scale(clip: Clip, facts: Facts) -> Iterator[Finding]:
    """Yield each step in which this call cut a scaled gradient, at the limit that it still has without a scale."""
    for record in (past.first for past in facts.earlier):
        for each in record.loop.clips if record.loop and record.loop.unscaled and record.is_natural else ():
            if (each.place, each.limit) == (clip.place, clip.limit) and each.scale != 1:
                yield _clipped_while_scaled(facts, each, each.scale, UNSCALE_FIRST, step=record.number)


def _is_fixed_factor(facts: Facts, natural: StepRecord) -> bool:
    """Tell whether the script's edit is one over the scale. Clipping by hand gives another factor in each step."""
    assert natural.loop and natural.loop.edit
    edits = [past.first.loop.edit for past in facts.earlier if past.first.loop and past.first.is_natural]
    factors = [edit.factor for edit in edits if edit]
    return natural.loop.edit.is_scalar and all(is_same_factor(factor, factors[-1]) for factor in factors[-2:])


def _is_explained(facts: Facts) -> bool:
    found = (*facts.earlier_findings, *facts.findings)
    return any(name in SIGNATURES for finding in found for name in finding.signature)


def _clipped_while_scaled(facts: Facts, clip: Clip, scale: float, fix: str, **more: Any) -> Finding:
    if clip.scaled_bystander:
        message = (
            f"the clipping at {clip.place} counts the gradient of {clip.scaled_bystander}, which no optimizer holds "
            f"and so is still scaled by {scale:g}. That cuts the others to {clip.kept:.3g} of their size. Clip only "
            "the optimizer's weights, or freeze the rest"
        )
    else:
        message = (
            f"the gradient is clipped at {clip.place} while it is still scaled by {scale:g}, so the limit of "
            f"{clip.limit:g} acts as {clip.limit / scale:.3g}. {fix}"
        )
    return facts.finding("clipped_while_scaled", message, **more)
