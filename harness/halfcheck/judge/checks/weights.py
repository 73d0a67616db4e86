"""The checks that the layers run on the optimizer's weights, and that only trained weights move."""

from collections.abc import Iterator

from halfcheck.judge.checks.ranks import first_unequal_shard
from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.record.step import StaleWeight, StepRecord


def tied_weights_stay_tied(facts: Facts) -> Iterator[Finding]:
    for name, twin in (facts.first.weights.untied or {}).items():
        message = f"the model ties it to {twin}, but the stack has made them two weights, which will drift apart"
        yield facts.finding("untied", message, name, rank=0)


def frozen_weights_stay_frozen(facts: Facts) -> Iterator[Finding]:
    for name in facts.first.weights.frozen_moved or []:
        yield facts.finding("frozen_moved", "it is frozen, yet it changed", name, rank=0)


def weights_are_current(facts: Facts) -> Iterator[Finding]:
    signature = "stale_at_start" if all(past.overflowed for past in facts.earlier) else "stale_weights"
    for record in facts.records:
        for stale in [*record.weights.stale, *_unlike_those_of_rank_0(facts, record)]:
            message = f"the layer ran on weights that are not the current masters rounded to {stale.dtype}"
            yield facts.finding(
                signature,
                message + facts.in_the_step + _advice(record),
                stale.name,
                rank=record.rank,
                as_if="dummy_step" if stale.before_dummy_step else None,
                tags=facts.tags,
            )


def _unlike_those_of_rank_0(facts: Facts, record: StepRecord) -> Iterator[StaleWeight]:
    """A rank holds only a shard of each master, so the rest of a working weight is held against rank 0's."""
    for name, digest in record.weights.copy_digests.items():
        if facts.first.weights.copy_digests.get(name, digest) != digest and not _have_parted(facts, name):
            yield StaleWeight(name, " or ".join(sorted(record.precision.working[name])))


def _have_parted(facts: Facts, name: str) -> bool:
    """Masters that differ between ranks are the business of the checks on ranks."""
    shards = [{key: x for key, x in each.weights.digests_before.items() if key[0] == name} for each in facts.records]
    return first_unequal_shard(shards) is not None


def _advice(record: StepRecord) -> str:
    if not record.loop:
        return ""
    if record.loop.has_engine:
        return ". The step overwrites the model's weights with the masters, and so undoes a load or an edit by hand"
    if record.weights.copy_digests:
        return ". Copy the masters into the model after each step"
    return ". An autocast context that spans steps keeps its casts: enter it anew for each forward pass"
