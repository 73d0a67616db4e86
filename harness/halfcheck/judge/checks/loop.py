"""The mistakes of a script's training loop that show in the order of its calls within one step."""

import math
from collections.abc import Iterator

from halfcheck.judge.facts import Facts
from halfcheck.judge.objective import SAME_FACTOR
from halfcheck.judge.verdict import Finding
from halfcheck.record.loop import Clip

# A limit that allows for the scale is about the scale times the usual limit, and nobody clips below this.
LOWEST_USUAL_LIMIT = 0.01


def gradients_were_cleared(facts: Facts) -> Iterator[Finding]:
    for loop in filter(None, (record.loop for record in facts.records)):
        for name, place in loop.left_over.items():
            message = (
                f"the gradient from the backward pass at {place} was used in a step and never cleared, so it is "
                f"left over in the step at {loop.place}. Call zero_grad() before this optimizer's first backward pass"
            )
            yield facts.finding("left_over", message, name)


def scale_is_taken_out(facts: Facts) -> Iterator[Finding]:
    loop = facts.loop
    scaled = [each for each in facts.first.passes if each.loss.scale != 1]
    # Halfway, in orders of magnitude, between a script that divides by the scale itself and one that does not.
    by_hand = loop.edit is not None and not loop.edit.factor > facts.scale**-0.5
    if scaled and not (loop.has_engine or loop.unscaled or facts.skipped or by_hand):
        message = (
            f"the loss at {scaled[0].place} is scaled by {facts.scale:g}, and the step at {loop.place} bypasses the "
            "scaler, so the gradient is never unscaled. Call scaler.step(optimizer), and then scaler.update()"
        )
        yield facts.finding("not_unscaled", message, ratio=facts.scale)


def scale_is_taken_out_once(facts: Facts) -> Iterator[Finding]:
    loop = facts.loop
    # A script that has not asked for the scale may divide by a count that happens to equal it.
    suspect = loop.unscaled and loop.scale_was_read and facts.scale != 1
    if suspect and loop.edit and math.isclose(loop.edit.factor * facts.scale, 1, rel_tol=SAME_FACTOR):
        message = f"the script divides the gradients by the loss scale, and so does the scaler at {loop.place}"
        yield facts.finding("unscaled_loss", message, ratio=1 / facts.scale)


def whole_loss_is_scaled(facts: Facts) -> Iterator[Finding]:
    if not facts.loop.unscaled or facts.scale == 1 or facts.loop.setup.inconclusive:
        return
    for each in facts.first.passes:
        if each.loss.partly_scaled or each.loss.scale == 1:
            what = "a term of the loss" if each.loss.partly_scaled else "the loss"
            message = (
                f"{what} at {each.place} is never scaled, yet its gradient is divided by the scale, {facts.scale:g}. "
                "Pass all of the loss through scaler.scale()"
            )
            yield facts.finding("unscaled_loss", message)


def mean_is_taken_once(facts: Facts) -> Iterator[Finding]:
    count = len(facts.first.passes)
    for each, weight in zip(facts.first.passes, facts.expected.loss_weights[0], strict=True):
        terms = each.loss.reductions
        # Dividing by the number of terms is the mean of those, and dividing a sum is a mean over its elements.
        divides = count > 1 and count in each.loss.own_divisors and len(terms) != count and set(terms) == {"mean"}
        if each.promise and divides and math.isclose(weight * count, 1):
            message = (
                f"applied {1 / count:.3g} of the true gradient: {each.promise.by} takes the mean over {count} "
                f"micro-batches at {each.place}, and the script has already divided the loss by {count}. Leave that out"
            )
            yield facts.finding("accumulation_twice", message, ratio=1 / count)


def clipping_comes_after_unscaling(facts: Facts) -> Iterator[Finding]:
    if facts.skipped or not facts.loop.unscaled:
        return
    for clip in facts.loop.clips:
        allows_for_the_scale = clip.may_allow_for_scale and clip.limit >= LOWEST_USUAL_LIMIT * facts.scale
        if clip.scaled and not allows_for_the_scale:
            yield _clipped_while_scaled(facts, clip, facts.scale, "Call scaler.unscale_(optimizer) first")


def clipping_comes_after_own_unscaling(facts: Facts) -> Iterator[Finding]:
    """A loss weight that the script takes out of the gradients again is a loss scale."""
    edit = facts.loop.edit
    scale = facts.first.passes[-1].loss.own_weight if facts.first.passes else 1.0
    if edit and math.isclose(edit.factor * scale, 1, rel_tol=SAME_FACTOR):
        for clip in facts.loop.clips:
            if clip.before_any_edit and clip.limit < LOWEST_USUAL_LIMIT * scale:
                yield _clipped_while_scaled(facts, clip, scale, "Divide by the scale first")


def clipping_takes_the_whole_norm(facts: Facts) -> Iterator[Finding]:
    own_shards = facts.first.weights.digests.keys()
    if facts.skipped or all(record.weights.digests.keys() == own_shards for record in facts.records):
        return
    for record in facts.records[1:]:
        assert record.loop
        for clip, other in zip(facts.loop.clips, record.loop.clips, strict=False):
            if clip.norm is None or other.norm is None or not math.isfinite(clip.limit + clip.norm + other.norm):
                continue
            if not math.isclose(clip.norm, other.norm, rel_tol=SAME_FACTOR):
                message = (
                    f"the clipping at {clip.place} takes the norm of each rank's shard alone: {clip.norm:.3g} on rank "
                    f"0, and {other.norm:.3g} on rank {record.rank}. Use the sharded model's own clip_grad_norm_"
                )
                yield facts.finding("wrong_norm", message)


def _clipped_while_scaled(facts: Facts, clip: Clip, scale: float, fix: str) -> Finding:
    message = (
        f"the gradient is clipped at {clip.place} while it is still scaled by {scale:g}, so the limit of "
        f"{clip.limit:g} acts as {clip.limit / scale:.3g}. {fix}"
    )
    return facts.finding("clipped_while_scaled", message)
