"""Which gradient is the true one: the weight that each backward pass has, and the one that it was promised."""

import math
import statistics

from halfcheck.record.passes import BackwardPass
from halfcheck.record.step import StepRecord
from halfcheck.spec.expectations import LossWeights
from halfcheck.spec.objective import Promise, is_same_factor

OVER_TARGETS = "the mean over all targets of the step"


def as_run(records: list[StepRecord]) -> LossWeights:
    """Return the factors that frameworks really put on a script's losses, apart from the loss scale."""
    return [[_given(each, record) for each in record.passes] for record in records]


def promised(records: list[StepRecord], instead: Promise | None = None) -> LossWeights:
    """Return the factor that each pass should have under its promise, or under the one given `instead`."""
    return [[_promised(each, instead or each.promise, record, records) for each in record.passes] for record in records]


def rank_weight(record: StepRecord) -> float:
    """Return how many times the mean over the ranks most weights get. It is 1 unless the script has set a divisor."""
    divisors = record.loop.rank_divisors if record.loop else {}
    if not divisors:
        return 1.0
    return record.ranks / statistics.mode(divisors.get(name, record.ranks) for name in record.weights.shapes)


def hand_weight(record: StepRecord) -> float:
    """Return the one number that the script has multiplied all gradients by, apart from taking out a loss scale."""
    edit = record.loop.edit if record.loop else None
    if not (record.loop and edit and edit.is_scalar and 0 < edit.factor < math.inf):
        return 1.0
    return edit.factor if record.loop.unscaled else edit.factor * record.loss_scale


def total_weights(records: list[StepRecord]) -> list[float]:
    """Return what the weights of all targets of the step's heaviest term add up to in the applied gradient.

    A mean has 1. There is one total for each way to count the targets, and none if the passes are not alike.
    """
    passes = [(each, record) for record in records for each in record.passes]
    if len({tuple(map(len, each.loss.totals)) for each, _ in passes}) != 1 or not passes[0][0].loss.totals:
        return []
    weighted = [
        [[_applied(each, record) * hand_weight(record) * total for total in term] for term in each.loss.totals]
        for each, record in passes
    ]
    terms = [[sum(totals) / len(records) for totals in zip(*term, strict=True)] for term in zip(*weighted, strict=True)]
    return max(terms, key=min)


def adds_up_to(weight: float, records: list[StepRecord]) -> bool:
    return any(is_same_factor(total, weight) for total in total_weights(records))


def adds_up_to_a_mean(records: list[StepRecord]) -> bool:
    return adds_up_to(1, records)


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


def has_own_divisor(records: list[StepRecord]) -> bool:
    """Tell whether a framework leaves the mean to a summed loss, which is divided by a number of unknown meaning."""
    first, last = records[0], records[0].passes[-1]
    if not (last.promise and last.loss.sum_is_divided) or last.loss.divided_by_count or adds_up_to_a_mean(records):
        return False
    return len(first.passes) > 1 and _given(last, first) == 1 and not (first.loop and first.loop.has_engine)


def _given(backward: BackwardPass, record: StepRecord) -> float:
    return backward.loss.factor / backward.loss.scale * rank_weight(record)


def _is_divided_in_hooks(backward: BackwardPass, record: StepRecord) -> bool:
    """An engine that has promised a weight, and has put no factor on the loss, divides where no tape sees it."""
    has_weight = bool(backward.promise and backward.promise.weight)
    return bool(record.loop and record.loop.has_engine) and has_weight and _given(backward, record) == 1


def _applied(backward: BackwardPass, record: StepRecord) -> float:
    if backward.promise and backward.promise.weight and _is_divided_in_hooks(backward, record):
        return backward.promise.weight
    return _given(backward, record)


def _promised(backward: BackwardPass, promise: Promise | None, record: StepRecord, records: list[StepRecord]) -> float:
    loss, given = backward.loss, _given(backward, record)
    if promise is None:
        return given  # the weight is the script's choice
    targets = _all_targets(promise, record, records)
    ranks = len(records) if promise.across_ranks else 1
    is_by_target = True
    if promise.weight is not None:
        due, is_by_target = promise.weight, False
    elif loss.divided_by_count and promise.count:
        due = ranks * promise.count / (targets or _shifted_targets(promise, record, records) or promise.count)
    elif set(loss.reductions) == {"sum"}:
        return given  # nothing can make a mean of this
    elif targets and loss.targets is not None:
        due = loss.targets / (targets / ranks)
    else:
        due, is_by_target = 1 / len(record.passes), False
    if _is_divided_in_hooks(backward, record):
        return due
    # The script may make up for what the framework has left out: on its loss, or on the gradients.
    if any(is_same_factor(given * factor, due) for factor in (*loss.own_factors, hand_weight(record)) if factor != 1):
        return given
    has_divided_sum = any(each.loss.sum_is_divided for each in record.passes)
    if record.loop and not is_by_target and (adds_up_to_a_mean(records) or has_divided_sum):
        return given
    return due


def _all_targets(promise: Promise, record: StepRecord, records: list[StepRecord]) -> int | None:
    """Return the number of targets in the step, if each loss is to count by its share of them."""
    return _count_targets(promise, record, records) if promise.over_tokens else None


def _shifted_targets(promise: Promise, record: StepRecord, records: list[StepRecord]) -> int | None:
    """Return the targets of a script's own loss, if the framework's count is off by no more than a shift explains."""
    targets = _count_targets(promise, record, records)
    rows = sum(each.promise.rows for each in pooled_passes(promise, record, records) if each.promise)
    return targets if targets and promise.count and abs(promise.count - targets) <= rows else None


def _count_targets(promise: Promise, record: StepRecord, records: list[StepRecord]) -> int | None:
    counts = [each.loss.targets for each in pooled_passes(promise, record, records)]
    return None if None in counts else sum(filter(None, counts))
