"""Follows what a script does to its gradients by hand, where that is a part of its model parallelism.

A script sums the gradients of copies, and divides by counts of ranks, between the backward pass and the step. So the
gradient is judged after that. A factor that all weights of a rank get is the script's own: a mean, or clipping by hand.
"""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace

import torch

from halfcheck.judge.gradient.likeness import is_ratio_of, multiple
from halfcheck.record.loop import Edit
from halfcheck.record.parallel import Group
from halfcheck.record.step import ShardKey, StepRecord
from halfcheck.replay.sketch import ShardSketch
from halfcheck.spec.objective import SAME_FACTOR
from halfcheck.spec.precision import is_finite

PLAIN = 4 * SAME_FACTOR  # what is left of a sum and a division in bf16


def after_edits(record: StepRecord) -> dict[ShardKey, ShardSketch | None]:
    assert record.gradients
    edited = {key: shard for key, shard in record.gradients.edited.items() if shard}
    return record.gradients.sketches | edited


def arrives_late(record: StepRecord) -> bool:
    """Tell whether the passes left no gradient in `.grad`, so that the factor which it has got since cannot be seen."""
    assert record.gradients
    gradients = record.gradients
    return bool(gradients.edited) and not any(
        shard and shard.norm for shard in map(gradients.sketches.get, gradients.edited)
    )


def with_edits(
    records: list[StepRecord], own_names: list[dict[str, str]], groups: list[set[Group]], counts: list[int]
) -> list[StepRecord]:
    """Return records whose gradients are those after the edits, without each rank's common factor.

    `own_names` has each rank's name for each common one, and `groups` the groups in which it has made collectives.
    """
    return [
        _of_rank(record, dict(_factors(record, records, own_names, groups[record.rank])), counts) for record in records
    ]


def _of_rank(record: StepRecord, factors: dict[ShardKey, float | None], counts: list[int]) -> StepRecord:
    assert record.gradients and record.loop
    if not (record.loop.edit and record.gradients.edited):
        return record
    shards = after_edits(record)
    unedited = [1.0 for key, shard in shards.items() if key not in record.gradients.edited and shard and shard.norm]
    common = statistics.median_low([*filter(None, factors.values()), *unedited] or [1.0])
    # Any other change, such as a mask or a factor of a tenth, is the script's own choice.
    chosen = {key[0] for key, each in factors.items() if not (each and is_ratio_of(each / common, counts, PLAIN))}
    divided = {key: each and ShardSketch(each.values / common, each.norm / abs(common)) for key, each in shards.items()}
    gradients = replace(record.gradients, sketches=divided, unseen=record.gradients.unseen | chosen)
    edit = Edit(1.0, common, record.loop.edit.scaled, is_scalar=True, place=record.loop.edit.place)
    return replace(record, gradients=gradients, loop=replace(record.loop, edit=edit))


def _factors(
    record: StepRecord, records: list[StepRecord], own_names: list[dict[str, str]], groups: set[Group]
) -> Iterator[tuple[ShardKey, float | None]]:
    """Yield each edited shard, with its factor on the sum of some ranks' gradients, or None if it is no such thing."""
    assert record.gradients
    common_names = [{own: common for common, own in names.items()} for names in own_names]
    for key, edited in {} if arrives_late(record) else record.gradients.edited.items():
        if edited is None:
            yield key, None
        elif edited.norm and is_finite(edited.values):
            own_name = own_names[record.rank].get(key[0], key[0])
            namesakes = [(names.get(own_name, own_name), *key[1:]) for names in common_names]
            sums = (_sum(records, ranks, key, namesakes) for ranks in [(record.rank,), *sorted(groups, key=len)])
            found = (multiple(edited.values, each, PLAIN) for each in (*sums, _sum(records, None, key, namesakes)))
            yield key, next((each for each in found if each and math.isfinite(each)), None)


def _sum(records: list[StepRecord], ranks: Group | None, key: ShardKey, namesakes: list) -> torch.Tensor:
    """Return the sum of a shard's gradients before any edit: over these ranks, or else over all that hold it."""
    total = None
    for record in records if ranks is None else (records[rank] for rank in ranks):
        assert record.gradients
        shards = record.gradients.sketches
        shard = shards.get(key) or (shards.get(namesakes[record.rank]) if ranks else None)
        if shard and (total is None or total.shape == shard.values.shape):
            total = shard.values if total is None else total + shard.values
    return torch.zeros(0) if total is None else total
