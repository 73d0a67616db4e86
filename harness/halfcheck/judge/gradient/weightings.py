"""Other ways to weigh the losses of a step than the declared one, which a wrong gradient is tried against."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from halfcheck.spec.case import Case
from halfcheck.spec.policy import Policy

OBJECTIVES = {
    "batches": "the mean of the micro-batches' means",
    "rank_tokens": "the mean over each rank's own targets",
    "tokens": "the mean over all targets of the step",
}
TERM_SUMMED = (
    "the sum over the micro-batches and ranks, in place of the mean, of a term that the model adds to its "
    "cross-entropy, such as a router's balancing loss"
)


@dataclass(frozen=True)
class Weighting:
    policy: Policy
    words: str
    signature: str | None = "wrong_mean"
    """It is None where the weighting keeps the promise as well as the declared one does."""
    added_terms: Literal["averaged", "summed"] | None = None


def others(case: Case, window: int, has_added_terms: bool) -> Iterator[Weighting]:
    policy, full = case.policy, case.scenario.accumulation
    if policy.objective != "batches":
        if has_added_terms:
            yield Weighting(policy, "", None, "averaged")
            yield Weighting(policy, TERM_SUMMED, "added_term_summed", "summed")
        for other in ("batches", "rank_tokens") if policy.objective == "tokens" else ("batches",):
            words = f"{OBJECTIVES[other]}, in place of {OBJECTIVES[policy.objective]}"
            yield Weighting(replace(policy, objective=other), words)
    elif window < full and policy.short_window == "mean":
        words = f"a short window of {window} micro-batches divided by {full}"
        yield Weighting(replace(policy, short_window="full"), words)
    elif window < full:
        words = f"the mean of a short window, declared to be divided by {full}"
        yield Weighting(replace(policy, short_window="mean"), words)
