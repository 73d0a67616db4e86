"""The checks on a script's own loop that concern how much each backward pass counts in a step."""

import math
from collections.abc import Iterator

from halfcheck.judge import objective
from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.spec.objective import is_same_factor
from halfcheck.words import some

FEWEST_STEPS = 3


def gradients_were_cleared(facts: Facts) -> Iterator[Finding]:
    for loop in filter(None, (record.loop for record in facts.records)):
        for name, place in loop.left_over.items():
            message = (
                f"the gradient from the backward pass at {place} was used in a step and never cleared, so it is "
                f"left over in the step at {loop.place}. Call zero_grad() before this optimizer's first backward pass"
            )
            yield facts.finding("left_over", message, name)
        for each in (each for each in loop.dropped_overflows if not each.was_cleared):
            message = (
                f"after an overflow in the backward pass at {each.place}, the step is left out and the gradient is not "
                "cleared, so it stays infinite and no step is taken again. Call zero_grad() on such a step too"
            )
            yield facts.finding("left_over", message)


def mean_is_taken_once(facts: Facts) -> Iterator[Finding]:
    """A framework takes the mean over the micro-batches, and the script divides by their count too."""
    count = len(facts.first.passes)
    if count < 2 or objective.adds_up_to_a_mean(facts.records):
        return
    # A count of tokens can fall on any number in one step, so a measured weight counts once it has lasted.
    steps = [records for records in facts.steps if records[0].is_natural and len(records[0].passes) == count]
    is_short = len(steps) >= FEWEST_STEPS and all(objective.adds_up_to(1 / count, records) for records in steps)
    for each, weight in zip(facts.first.passes, facts.expected.loss_weights[0], strict=True):
        if not (each.promise and math.isclose(weight * count, 1)):
            continue
        # Dividing by the number of terms is the mean of those, and dividing a sum is a mean over its elements.
        terms = each.loss.reductions
        if count in each.loss.own_divisors and len(terms) != count and set(terms) == {"mean"}:
            again = f"has already divided the loss by {count}. Leave that out"
        elif is_short and is_same_factor(objective.hand_weight(facts.first) * count, 1):
            again = f"then divides the gradients by {count} as well. Leave that out"
        elif is_short and each.loss.sum_is_divided and count not in each.loss.own_factors:
            again = f"has already divided its summed loss by the targets of all of them. Multiply it by {count}"
        else:
            continue
        message = (
            f"applied {1 / count:.3g} of the true gradient: {each.promise.by} takes the mean over {count} "
            f"micro-batches at {each.place}, and the script {again}"
        )
        yield facts.finding("accumulation_twice", message, ratio=1 / count)


def ranks_count_alike_in_all_weights(facts: Facts) -> Iterator[Finding]:
    divisors = {name: facts.loop.rank_divisors.get(name, facts.first.ranks) for name in facts.first.weights.shapes}
    usual = facts.first.ranks / objective.rank_weight(facts.first)
    if odd := [name for name, divisor in divisors.items() if not math.isclose(divisor, usual)]:
        message = (
            f"the sum over the ranks is divided by {divisors[odd[0]]:g} for {some(odd)}, and by {usual:g} for the "
            f"rest{facts.in_the_step}. Set the same divisor on every sharded module, since it holds for one alone"
        )
        yield facts.finding("uneven_ranks", message, odd[0], ratio=usual / divisors[odd[0]])


def clipping_takes_the_whole_norm(facts: Facts) -> Iterator[Finding]:
    own_shards = facts.first.weights.digests.keys()
    if facts.skipped or all(record.weights.digests.keys() == own_shards for record in facts.records):
        return
    for record in facts.records[1:]:
        assert record.loop
        own, theirs = facts.loop.edit, record.loop.edit
        if own and theirs and own.is_scalar and theirs.is_scalar and not is_same_factor(own.factor, theirs.factor):
            where = f"at {own.place}" if own.place else f"before the step at {facts.loop.place}"
            message = (
                f"the script multiplies each rank's shard of the gradient by another number {where}: {own.factor:.3g} "
                f"on rank 0, and {theirs.factor:.3g} on rank {record.rank}. Take the norm or the count over all ranks"
            )
            yield facts.finding("wrong_norm", message)
        for clip, other in zip(facts.loop.clips, record.loop.clips, strict=False):
            if clip.norm is None or other.norm is None or not math.isfinite(clip.limit + clip.norm + other.norm):
                continue
            if not is_same_factor(clip.norm, other.norm):
                message = (
                    f"the clipping at {clip.place} takes the norm of each rank's shard alone: {clip.norm:.3g} on rank "
                    f"0, and {other.norm:.3g} on rank {record.rank}. {_take_the_whole_norm(facts, record.rank)}"
                )
                yield facts.finding("wrong_norm", message)


def _take_the_whole_norm(facts: Facts, rank: int) -> str:
    if axis := facts.first.mesh and facts.first.mesh.axis_of(0, rank):
        return f"All-reduce the squared norm over {axis}, with each copy counted once"
    return "Use the sharded model's own clip_grad_norm_"
