"""The mistakes of a training loop that show in the order of its calls."""

import math
from collections.abc import Iterator

from halfcheck.judge.script.facts import Facts
from halfcheck.judge.script.objective import SAME_FACTOR
from halfcheck.judge.verdict import Finding

# A limit that allows for the scale is about the scale times the usual limit, and nobody clips below this.
LOWEST_USUAL_LIMIT = 0.01


def gradients_were_cleared(facts: Facts) -> Iterator[Finding]:
    for record in facts.records:
        for name, place in record.left_over.items():
            message = (
                f"the gradient from the backward pass at {place} was used in a step and never cleared, so it is "
                f"left over in the step at {record.place}. Call zero_grad() before this optimizer's first backward pass"
            )
            yield facts.finding("gradient", "left_over", message, name)


def scale_is_taken_out(facts: Facts) -> Iterator[Finding]:
    record = facts.first
    scaled = [each for each in record.passes if each.loss.scale != 1]
    # Halfway, in orders of magnitude, between a script that divides by the scale itself and one that does not.
    by_hand = record.edit is not None and not record.edit.factor > facts.scale**-0.5
    if scaled and not (record.managed or record.unscaled or record.skipped or by_hand):
        message = (
            f"the loss at {scaled[0].place} is scaled by {facts.scale:g}, and the step at {record.place} bypasses the "
            "scaler, so the gradient is never unscaled. Call scaler.step(optimizer), and then scaler.update()"
        )
        yield facts.finding("gradient", "not_unscaled", message, ratio=facts.scale)


def scale_is_taken_out_once(facts: Facts) -> Iterator[Finding]:
    record = facts.first
    # A script that has not asked for the scale may divide by a count that happens to equal it.
    suspect = record.unscaled and record.scale_was_read and facts.scale != 1
    if suspect and record.edit and math.isclose(record.edit.factor * facts.scale, 1, rel_tol=SAME_FACTOR):
        message = f"the script divides the gradients by the loss scale, and so does the scaler at {facts.first.place}"
        yield facts.finding("gradient", "unscaled_loss", message, ratio=1 / facts.scale)


def whole_loss_is_scaled(facts: Facts) -> Iterator[Finding]:
    record = facts.first
    for each in record.passes if record.unscaled and facts.scale != 1 and not record.setup.inconclusive else ():
        if each.loss.partly_scaled or each.loss.scale == 1:
            what = "a term of the loss" if each.loss.partly_scaled else "the loss"
            message = (
                f"{what} at {each.place} is never scaled, yet its gradient is divided by the scale, {facts.scale:g}. "
                "Pass all of the loss through scaler.scale()"
            )
            yield facts.finding("gradient", "unscaled_loss", message)


def mean_is_taken_once(facts: Facts) -> Iterator[Finding]:
    passes = facts.first.passes
    for each, weight in zip(passes, facts.reference.weights[0], strict=True):
        count, terms = len(passes), each.loss.reductions
        # Dividing by the number of terms is the mean of those, and dividing a sum is a mean over its elements.
        divides = count > 1 and count in each.loss.own_divisors and len(terms) != count and set(terms) == {"mean"}
        if each.promise and divides and math.isclose(weight * count, 1):
            message = (
                f"applied {1 / count:.3g} of the true gradient: {each.promise.by} takes the mean over {count} "
                f"micro-batches at {each.place}, and the script has already divided the loss by {count}. Leave that out"
            )
            yield facts.finding("gradient", "accumulation_twice", message, ratio=1 / count)


def clipping_comes_after_unscaling(facts: Facts) -> Iterator[Finding]:
    for clip in facts.first.clips if not facts.first.skipped and facts.first.unscaled else ():
        allows_for_it = clip.scale_was_read and clip.limit >= LOWEST_USUAL_LIMIT * facts.scale
        if clip.scaled and not allows_for_it:
            message = (
                f"the gradient is clipped at {clip.place} while it is still scaled by {facts.scale:g}, so the limit "
                f"of {clip.limit:g} acts as {clip.limit / facts.scale:.3g}. Call scaler.unscale_(optimizer) first"
            )
            yield facts.finding("gradient", "clipped_while_scaled", message)


def clipping_comes_after_own_unscaling(facts: Facts) -> Iterator[Finding]:
    """A loss weight that the script takes out of the gradients again is a loss scale."""
    record = facts.first
    scale = record.passes[-1].loss.own_weight if record.passes else 1.0
    if record.edit and math.isclose(record.edit.factor * scale, 1, rel_tol=SAME_FACTOR):
        for clip in (each for each in record.clips if each.cut and each.limit < LOWEST_USUAL_LIMIT * scale):
            message = (
                f"the gradient is clipped at {clip.place} while it is still scaled by {scale:g}, so the limit of "
                f"{clip.limit:g} acts as {clip.limit / scale:.3g}. Divide by the scale first"
            )
            yield facts.finding("gradient", "clipped_while_scaled", message)


def clipping_takes_the_whole_norm(facts: Facts) -> Iterator[Finding]:
    first = facts.first
    sharded = any(record.gradients.keys() != first.gradients.keys() for record in facts.records)
    for record in facts.records[1:] if sharded and not first.skipped else ():
        for clip, other in zip(first.clips, record.clips, strict=False):
            if clip.norm is None or other.norm is None or not math.isfinite(clip.limit + clip.norm + other.norm):
                continue
            if not math.isclose(clip.norm, other.norm, rel_tol=SAME_FACTOR):
                message = (
                    f"the clipping at {clip.place} takes the norm of each rank's shard alone: {clip.norm:.3g} on rank "
                    f"0, and {other.norm:.3g} on rank {record.rank}. Use the sharded model's own clip_grad_norm_"
                )
                yield facts.finding("gradient", "wrong_norm", message)
