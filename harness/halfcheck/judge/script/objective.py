"""Which gradient is the true one: the weight that each backward pass has, and the one that it was promised."""

import math

from halfcheck.record.step import BackwardPass, StepRecord

Weights = list[list[float]]  # by rank and pass
# Factors may have been rounded to half precision on their way into a loss.
SAME_FACTOR = 2.0**-8
OVER_TARGETS = "the mean over all targets of the step"


def as_run(records: list[StepRecord]) -> Weights:
    return [[each.loss.factor / each.loss.scale for each in record.passes] for record in records]


def promised(records: list[StepRecord]) -> Weights:
    """Where nobody promised anything, the weights are the script's choice."""
    return [[_promised(each, record, records) for each in record.passes] for record in records]


def differ(ones: Weights, others: Weights) -> bool:
    pairs = (pair for rank in zip(ones, others, strict=True) for pair in zip(*rank, strict=True))
    return not all(math.isclose(one, other, rel_tol=1e-6) for one, other in pairs)


def name(records: list[StepRecord]) -> str:
    """Return the words for what a framework has promised."""
    last = records[0].passes[-1]
    over_targets = last.promise and (last.loss.counted or _shares(last, records[0], records))
    return OVER_TARGETS if over_targets else "the mean over micro-batches" + " and ranks" * (len(records) > 1)


def describe(records: list[StepRecord]) -> str:
    """Say what the script descends on."""
    passes, last = records[0].passes, records[0].passes[-1]
    kinds, terms = {kind for each in passes for kind in each.loss.reductions}, len(last.loss.reductions)
    loss = {"sum": "a summed loss", "mean": "a mean loss"}.get(str(*kinds) if len(kinds) == 1 else "", "the loss")
    loss = f"a loss of {terms} terms" if terms > 1 else loss
    own = [each.loss.own_weight for each in passes]
    weights, count = promised(records)[0], len(passes)
    if not last.promise or not _is_mean(weights):  # then the script's factor is a part of how the passes add up
        weights, own = [weight * each for weight, each in zip(weights, own, strict=True)], [1.0]
    if name(records) == OVER_TARGETS:
        words = OVER_TARGETS
    elif count > 1 and _is_mean(weights):
        uneven = len({each.loss.targets for each in passes}) > 1 and kinds == {"mean"}
        words = f"the mean of {loss} over {count} micro-batches" + ", a mean of means over unequal targets" * uneven
    else:
        words = (loss if count == 1 else f"the sum of {loss} over {count} backward passes") + _weighted(weights)
    apart = any(x != records[0].digests.get(span, x) for record in records for span, x in record.digests.items())
    words += ", averaged over the ranks" * (len(records) > 1 and not apart)
    if last.promise and (name(records) == OVER_TARGETS or _is_mean(weights)):
        return f"{words}, as {last.promise.by} promises{_weighted(own)}{_undivided(records)}"
    return f"{words}: the script's own choice"


def _undivided(records: list[StepRecord]) -> str:
    """The weight of such a term may have been chosen with this in mind, so it is stated and no fault."""
    last = records[0].passes[-1]
    times = len(_pool(last, records[0], records))
    words = f"; but a further term, such as a router's loss, is not divided, and so counts {times} times its weight"
    return words if last.loss.partly_counted and times > 1 else ""


def _is_mean(weights: list[float]) -> bool:
    return all(math.isclose(weight * len(weights), 1, rel_tol=SAME_FACTOR) for weight in weights)


def _weighted(weights: list[float]) -> str:
    shown = list(dict.fromkeys(f"{each:.4g}" for each in weights))
    return "" if shown == ["1"] else f", with a loss weight of {', '.join(shown[:4])}"


def _promised(one: BackwardPass, record: StepRecord, records: list[StepRecord]) -> float:
    promise, loss, given = one.promise, one.loss, one.loss.factor / one.loss.scale
    if promise is None:
        return given
    targets = _shares(one, record, records)
    if promise.weight is not None:
        due = promise.weight
    elif loss.counted and promise.count:
        due = float(len(records) if promise.across_ranks else 1)
        rows = sum(each.promise.rows for each in _pool(one, record, records) if each.promise)
        due *= promise.count / targets if targets and abs(promise.count - targets) > rows else 1
    elif set(loss.reductions) == {"sum"}:
        return given  # nothing can make a mean of this
    elif targets and loss.targets is not None:
        due = loss.targets / targets * (len(records) if promise.across_ranks else 1)
    else:
        due = 1 / len(record.passes)
    if record.managed and promise.weight and given == 1:
        return due  # the engine divides in hooks, which are not on the tape
    # The loss may have been given the missing factor by hand.
    mended = any(math.isclose(given * factor, due, rel_tol=SAME_FACTOR) for factor in loss.own_factors)
    return given if mended else due


def _pool(one: BackwardPass, record: StepRecord, records: list[StepRecord]) -> list[BackwardPass]:
    """Return the passes over which the targets are counted."""
    ranks = records if one.promise and one.promise.across_ranks else [record]
    return [each for rank in ranks for each in rank.passes]


def _shares(one: BackwardPass, record: StepRecord, records: list[StepRecord]) -> int | None:
    """Return the number of targets in the step, if each loss is to count by its share of them."""
    counts = [each.loss.targets for each in _pool(one, record, records)]
    return sum(filter(None, counts)) if one.promise and one.promise.over_tokens and None not in counts else None
