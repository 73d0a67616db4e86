"""Says which objective a script descends on."""

import math

from halfcheck.judge import objective
from halfcheck.record.passes import BackwardPass
from halfcheck.record.step import StepRecord


def describe(records: list[StepRecord]) -> str:
    """Return the words for a step that has backward passes."""
    passes, promise = records[0].passes, records[0].passes[-1].promise
    weights = objective.promised(records)[0]
    own_weights = [each.loss.own_weight for each in passes]
    if not promise or not _is_mean(weights):  # then the script's factor is a part of how the passes add up
        weights = [weight * own for weight, own in zip(weights, own_weights, strict=True)]
        own_weights = [1.0]
    over_targets = objective.is_over_targets(records)
    text = objective.OVER_TARGETS if over_targets else _over_passes(passes, weights)
    if len(records) > 1 and not _have_parted(records):
        text += ", averaged over the ranks"
    if not (promise and (over_targets or _is_mean(weights))):
        return f"{text}: the script's own choice"
    text += f", as {promise.by} promises{_weighted(own_weights)}"
    # The weight of an undivided term may have been chosen with this in mind, so it is stated and no fault.
    times = len(objective.pooled_passes(promise, records[0], records))
    if passes[-1].loss.partly_divided_by_count and times > 1:
        text += f"; but a further term, such as a router's loss, is not divided, and so counts {times} times its weight"
    return text


def _over_passes(passes: list[BackwardPass], weights: list[float]) -> str:
    reductions = {kind for each in passes for kind in each.loss.reductions}
    terms = len(passes[-1].loss.reductions)
    if terms > 1:
        loss = f"a loss of {terms} terms"
    elif reductions == {"sum"}:
        loss = "a summed loss"
    elif reductions == {"mean"}:
        loss = "a mean loss"
    else:
        loss = "the loss"
    if len(passes) == 1:
        return loss + _weighted(weights)
    if not _is_mean(weights):
        return f"the sum of {loss} over {len(passes)} backward passes{_weighted(weights)}"
    text = f"the mean of {loss} over {len(passes)} micro-batches"
    if reductions == {"mean"} and len({each.loss.targets for each in passes}) > 1:
        text += ", a mean of means over unequal targets"
    return text


def _have_parted(records: list[StepRecord]) -> bool:
    first = records[0].weights.digests
    return any(digest != first.get(key, digest) for each in records for key, digest in each.weights.digests.items())


def _is_mean(weights: list[float]) -> bool:
    return all(math.isclose(weight * len(weights), 1, rel_tol=objective.SAME_FACTOR) for weight in weights)


def _weighted(weights: list[float]) -> str:
    shown = list(dict.fromkeys(f"{each:.4g}" for each in weights))
    return "" if shown == ["1"] else f", with a loss weight of {', '.join(shown[:4])}"
