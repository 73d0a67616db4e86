"""Which gradient is the true one: the weight that each backward pass has, and the one that it was promised."""

import math

from halfcheck.record.passes import BackwardPass
from halfcheck.record.step import StepRecord
from halfcheck.spec.expectations import LossWeights
from halfcheck.spec.objective import Promise

# Factors may have been rounded to half precision on their way into a loss.
SAME_FACTOR = 2.0**-8
OVER_TARGETS = "the mean over all targets of the step"


def as_run(records: list[StepRecord]) -> LossWeights:
    """Return the factors that frameworks really put on a script's losses, apart from the loss scale."""
    return [[_given(each) for each in record.passes] for record in records]


def promised(records: list[StepRecord], instead: Promise | None = None) -> LossWeights:
    """Return the factor that each pass should have under its promise, or under the one given `instead`."""
    return [[_promised(each, instead or each.promise, record, records) for each in record.passes] for record in records]


def differ(ones: LossWeights, others: LossWeights) -> bool:
    pairs = (pair for rank in zip(ones, others, strict=True) for pair in zip(*rank, strict=True))
    return not all(math.isclose(one, other, rel_tol=1e-6) for one, other in pairs)


def is_over_targets(records: list[StepRecord]) -> bool:
    """Tell whether a framework has promised that each target of the step counts alike."""
    last = records[0].passes[-1]
    return bool(last.promise and (last.loss.divided_by_count or _all_targets(last.promise, records[0], records)))


def pooled_passes(promise: Promise, record: StepRecord, records: list[StepRecord]) -> list[BackwardPass]:
    """Return the passes over which a promise counts the targets, as seen from one rank."""
    ranks = records if promise.across_ranks else [record]
    return [each for rank in ranks for each in rank.passes]


def _given(backward: BackwardPass) -> float:
    return backward.loss.factor / backward.loss.scale


def _promised(backward: BackwardPass, promise: Promise | None, record: StepRecord, records: list[StepRecord]) -> float:
    loss, given = backward.loss, _given(backward)
    if promise is None:
        return given  # the weight is the script's choice
    targets = _all_targets(promise, record, records)
    ranks = len(records) if promise.across_ranks else 1
    if promise.weight is not None:
        due = promise.weight
    elif loss.divided_by_count and promise.count:
        due = float(ranks)
        rows = sum(each.promise.rows for each in pooled_passes(promise, record, records) if each.promise)
        if targets and abs(promise.count - targets) > rows:
            due *= promise.count / targets
    elif set(loss.reductions) == {"sum"}:
        return given  # nothing can make a mean of this
    elif targets and loss.targets is not None:
        due = loss.targets / (targets / ranks)
    else:
        due = 1 / len(record.passes)
    if record.loop and record.loop.has_engine and promise.weight and given == 1:
        return due  # the engine divides in hooks, which are not on the tape
    divided_by_hand = any(math.isclose(given * factor, due, rel_tol=SAME_FACTOR) for factor in loss.own_factors)
    return given if divided_by_hand else due


def _all_targets(promise: Promise, record: StepRecord, records: list[StepRecord]) -> int | None:
    """Return the number of targets in the step, if each loss is to count by its share of them."""
    counts = [each.loss.targets for each in pooled_passes(promise, record, records)]
    return sum(filter(None, counts)) if promise.over_tokens and None not in counts else None
