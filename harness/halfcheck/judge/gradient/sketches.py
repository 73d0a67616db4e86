"""Adds up the sketches of a script's applied gradient, and gives them the norms that the ranks have measured."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import torch

from halfcheck.record.step import ShardKey, StepRecord
from halfcheck.replay import sketch
from halfcheck.replay.sketch import ShardSketch
from halfcheck.tensors.store import TensorStore
from halfcheck.tensors.values import norm

ByRank = Sequence[Mapping[ShardKey, ShardSketch | None]]  # None stands for a shard of zeros


def join(ranks: ByRank, divisor: float = 1.0) -> TensorStore:
    """Return each weight's calibrated sketch over `divisor`. A shard that several ranks hold is their mean."""
    sums = _sums(ranks)
    return TensorStore({name: (each.values * (_factor(each) / divisor)).float() for name, each in sums.items()})


def applied(records: list[StepRecord]) -> TensorStore:
    """Return the sketch of each weight's unscaled gradient in a script's step."""
    loop = records[0].loop
    assert loop
    is_unscaled_by_hand = (loop.edit or loop.by_hand) and not (loop.unscaled or loop.has_engine)
    ranks = [record.gradients.sketches for record in records if record.gradients]
    return join(ranks, records[0].loss_scale if is_unscaled_by_hand else 1.0)


def calibration(ranks: ByRank) -> dict[str, float]:
    """Return the factor that gives each applied gradient's sketch the gradient's own norm.

    With the same factor, the sketch of a true gradient that points the same way has the true norm too. Clipping and
    the norm that a framework reports are judged more finely than a sketch alone would allow.
    """
    return {name: _factor(each) for name, each in _sums(ranks).items()}


def _sums(ranks: ByRank) -> dict[str, ShardSketch]:
    holders = Counter(key for shards in ranks for key in shards)
    values: dict[str, list[torch.Tensor]] = defaultdict(list)
    norms: dict[str, list[float]] = defaultdict(list)
    for shards in ranks:
        for key, shard in shards.items():
            if shard is not None:
                values[key[0]].append(shard.values / holders[key])
                norms[key[0]].append(shard.norm / math.sqrt(holders[key]))
    return {name: ShardSketch(torch.stack(values[name]).sum(0), math.hypot(*norms[name])) for name in values}


def _factor(whole: ShardSketch) -> float:
    if len(whole.values) < sketch.BUCKETS:  # the weight is its own sketch
        return 1.0
    factor = whole.norm / (norm(whole.values) or math.nan)
    # Beyond this, the ranks hold different gradients, and their norms say nothing about that of the mean.
    return factor if abs(factor - 1) <= sketch.ERROR else 1.0
