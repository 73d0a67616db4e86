"""Says which objective a script descends on."""

from halfcheck.judge import objective
from halfcheck.record.parallel import Mesh
from halfcheck.record.passes import BackwardPass
from halfcheck.record.step import StepRecord
from halfcheck.spec.objective import is_same_factor


def describe(records: list[StepRecord], is_hand_weight_steady: bool) -> str:
    """Return the words for a step that has backward passes. A factor on the gradients that varies is no loss weight."""
    first = records[0]
    passes, promise = first.passes, first.passes[-1].promise
    rank_weight, hand_weight = objective.rank_weight(first), objective.hand_weight(first)
    is_mean = objective.adds_up_to_a_mean(records)
    is_divided_sum = is_mean and {kind for each in passes for kind in each.loss.reductions} == {"sum"}
    if is_divided_sum and not objective.is_over_targets(records):
        text = objective.OVER_TARGETS + (", on all ranks" if len(records) > 1 else "")
        return text + (f", as {promise.by} promises" if promise else ": the script's own choice")

    weights = [weight / rank_weight for weight in objective.promised(records)[0]]
    by_hand = hand_weight if is_hand_weight_steady else 1
    over_ranks = _losses_summed(first.mesh, rank_weight * by_hand) if first.mesh else rank_weight
    own_weights = [each.loss.own_weight * by_hand * rank_weight / over_ranks for each in passes]
    if not promise or not _is_mean(weights):  # then the script's factor is a part of how the passes add up
        weights = [weight * own for weight, own in zip(weights, own_weights, strict=True)]
        own_weights = [1.0]
    over_targets = objective.is_over_targets(records)
    text = objective.OVER_TARGETS if over_targets else _over_passes(passes, weights)
    if first.mesh:
        text += _over_mesh(first.mesh, over_ranks if is_hand_weight_steady else None)
    elif len(records) > 1 and not _have_parted(records):
        divisor = len(records) / rank_weight
        text += ", averaged over the ranks" if rank_weight == 1 else ", summed over the ranks"
        text += f" and divided by {divisor:g}" if divisor not in (1, len(records)) else ""
    if not (promise and (over_targets or _is_mean(weights))):
        return f"{text}: the script's own choice"
    text += f", as {promise.by} promises{_weighted(own_weights)}"
    # The weight of an undivided term may have been chosen with this in mind, so it is stated and no fault.
    if (times := _times_counted(records)) > 1:
        text += (
            f"; but a further term, such as a router's loss, is not divided, and so counts {times:g} times its weight"
        )
    return text


def _losses_summed(mesh: Mesh, weight: float) -> int:
    """Return how many of the ranks' losses are summed, if a factor on their mean is just that."""
    count = len(mesh.first_losses)
    return next((each for each in range(1, count + 1) if not count % each and is_same_factor(each, weight)), 1)


def _over_mesh(mesh: Mesh, summed: float | None) -> str:
    """`summed` is None if clipping by hand hides whether the script divides by a number of ranks."""
    count = len(mesh.first_losses)
    if count == 1:
        return ", which the ranks compute together"
    if summed is None:
        return f", summed or averaged over the {count} losses of the ranks"
    if summed == 1:
        return f", averaged over the {count} losses of the ranks"
    return f", summed over the {count} losses of the ranks" + (
        f" and divided by {count / summed:g}" if summed < count else ""
    )


def _times_counted(records: list[StepRecord]) -> float:
    """Return how often a term counts that the framework's count of targets does not divide."""
    last, count = records[0].passes[-1], len(records[0].passes)
    assert last.promise
    pooled = len(objective.pooled_passes(last.promise, records[0], records))
    times = [1.0]
    for factors in last.loss.undivided_factors:
        divisors = [each for each in (pooled, count) if any(is_same_factor(factor * each, 1) for factor in factors)]
        times.append(pooled / max(divisors, default=1))
    return max(times)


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
    return all(is_same_factor(weight * len(weights), 1) for weight in weights)


def _weighted(weights: list[float]) -> str:
    shown = list(dict.fromkeys(f"{each:.4g}" for each in weights))
    return "" if shown == ["1"] else f", with a loss weight of {', '.join(shown[:4])}"
