"""Other ways to weigh the losses of a step than the promised one, which a wrong gradient is tried against."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from halfcheck.judge import objective
from halfcheck.record.step import StepRecord
from halfcheck.replay.interface import Reference
from halfcheck.spec.expectations import Expectations, LossWeights
from halfcheck.spec.objective import Promise

TERM_SUMMED = (
    "the sum over the micro-batches and ranks, in place of the mean, of a term that the model adds to its "
    "cross-entropy, such as a router's balancing loss"
)
MISCOUNTED = "the sum over a count that includes the first label of each row, which the loss shifts out"


@dataclass(frozen=True)
class Weighting:
    """One way to weigh the losses, with the words and the signature of a finding if it was the one applied."""

    reference: Reference
    message: str
    signature: str | None = "wrong_mean"
    """None where the weighting keeps the promise as well as the declared one does."""
    may_have_second_cause: bool = False
    """The weighting still counts as found if a named wrong factor comes on top of it."""
    tags: tuple[str, ...] = ()


def guesses(records: list[StepRecord], expected: Expectations, reference: Reference) -> Iterator[Weighting]:
    """Yield the likely weightings. A script needs no guesses, since its tape shows the factor on each loss."""
    promise = records[0].passes[-1].promise
    if records[0].loop or promise is None:
        return

    def under(other: Promise) -> Reference:
        return reference.reweighted(objective.promised(records, instead=other))

    window, full = expected.micro_batches, expected.full_window
    if promise.over_tokens:
        if averaged := reference.with_added_terms(1 / window):
            yield Weighting(averaged, "", signature=None)
        if summed := reference.with_added_terms(expected.ranks if promise.across_ranks else 1):
            yield Weighting(summed, TERM_SUMMED, "added_term_summed")
        if miscounted := _with_shifted_labels_counted(records, promise, expected.loss_weights):
            yield Weighting(reference.reweighted(miscounted), MISCOUNTED, tags=("miscounted",))
        others = [replace(promise, over_tokens=False, across_ranks=False)]
        if promise.across_ranks:
            others.append(replace(promise, across_ranks=False))
        for other in others:
            message = f"{_words_for(other)}, in place of {_words_for(promise)}"
            yield Weighting(under(other), message, may_have_second_cause=True)
    elif window < full and promise.weight is None:
        message = f"a short window of {window} micro-batches divided by {full}"
        yield Weighting(under(replace(promise, weight=1 / full)), message)
    elif window < full:
        message = f"the mean of a short window, declared to be divided by {full}"
        yield Weighting(under(replace(promise, weight=None)), message)


def _with_shifted_labels_counted(records: list[StepRecord], promise: Promise, due: LossWeights) -> LossWeights | None:
    """Return the weights that result if one more target is counted in each row."""
    weights = []
    for record, own in zip(records, due, strict=True):
        passes = objective.pooled_passes(promise, record, records)
        targets = sum(each.loss.targets or 0 for each in passes)
        rows = sum(each.promise.rows for each in passes if each.promise)
        if not (targets and rows):
            return None
        weights.append([weight * targets / (targets + rows) for weight in own])
    return weights


def _words_for(promise: Promise) -> str:
    if not promise.over_tokens:
        return "the mean of the micro-batches' means"
    return objective.OVER_TARGETS if promise.across_ranks else "the mean over each rank's own targets"
