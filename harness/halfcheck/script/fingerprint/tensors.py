"""Joins the ranks' summaries of shards into one mark for each whole tensor."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch

from halfcheck.record.step import ShardKey, StepRecord
from halfcheck.record.summaries import ShardCourse, ShardSummary, StepSummaries
from halfcheck.report.fingerprint import TensorMark, WeightStep

Part = TypeVar("Part")
Holdings = list[list[Part]]  # for each shard of a weight, the part of each rank that holds it


def summaries_of(record: StepRecord) -> StepSummaries:
    assert record.summaries
    return record.summaries


def weight_steps(records: list[StepRecord]) -> dict[str, WeightStep]:
    """Return what the step did to each weight. The gradient and its noise are left for the caller to add."""
    groups = {name: index for index, group in enumerate(records[0].optimizer.groups) for name in group.names}
    by_name = _by_name(summaries_of(record).shards for record in records)
    names = (name for name in records[0].weights.shapes if name in by_name)
    return {name: _weight_step(by_name[name], groups.get(name, 0)) for name in names}


def frozen_marks(records: list[StepRecord]) -> dict[str, TensorMark]:
    by_name = _by_name(summaries_of(record).frozen for record in records)
    marks = {name: _joined(holdings, lambda summary: summary) for name, holdings in by_name.items()}
    return {name: mark for name, mark in marks.items() if mark and mark.is_finite}


def _weight_step(holdings: Holdings[ShardCourse], group: int) -> WeightStep:
    courses = [course for holders in holdings for course in holders]
    before, update = _joined(holdings, lambda each: each.before), _joined(holdings, lambda each: each.update)
    assert before and update
    # Ranks may keep the state of different weights, as under torch's ZeroRedundancyOptimizer.
    keepers = [[course for course in holders if course.state] or holders for holders in holdings]
    keys = dict.fromkeys(key for course in courses for key in course.state)
    state = {key: _joined(keepers, lambda each, key=key: each.state.get(key)) for key in keys}  # type: ignore[misc]
    return WeightStep(
        group=group,
        before=before,
        update=update,
        received=_joined(holdings, lambda each: each.received),
        descent=sum((course.descent or 0.0) / len(holders) for holders in holdings for course in holders),
        state={key: mark for key, mark in state.items() if mark},
        count=next((course.count for course in courses if course.count is not None), None),
        had_state=any(course.had_state for course in courses),
    )


def _by_name(ranks: Iterable[Mapping[ShardKey, Part]]) -> dict[str, Holdings[Part]]:
    holders: dict[ShardKey, list[Part]] = defaultdict(list)
    for shards in ranks:
        for key, part in shards.items():
            holders[key].append(part)
    by_name = defaultdict(list)
    for (name, _, _), parts in holders.items():
        by_name[name].append(parts)
    return by_name


def _joined(holdings: Holdings[Part], pick: Callable[[Part], ShardSummary | None]) -> TensorMark | None:
    """A shard that several ranks hold counts as their mean, and has the checksum of the first."""
    sketches, squares, checksum = [], 0.0, 0
    for holders in holdings:
        summaries = [summary for summary in map(pick, holders) if summary]
        sketches += [summary.values / len(holders) for summary in summaries]
        squares += sum(summary.norm**2 for summary in summaries) / len(holders)
        checksum += summaries[0].checksum if summaries else 0
    return TensorMark.of(math.sqrt(squares), torch.stack(sketches).sum(0).numpy(), checksum) if sketches else None
