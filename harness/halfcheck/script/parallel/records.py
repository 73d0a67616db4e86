"""Rewrites the ranks' records of a step so that they describe one model."""

import copy
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch

from halfcheck.record.parallel import Group
from halfcheck.record.step import StepRecord
from halfcheck.script.evidence import loop_of
from halfcheck.script.parallel.plan import ReplayPlan


def with_losses(records: list[StepRecord], plan: ReplayPlan, replicas: list[Group]) -> list[StepRecord]:
    """Give each rank its passes that start from a loss. A pipeline's earlier stages get those of the last."""
    changed = list(records)
    for replica in replicas:
        holders = [rank for rank in replica if plan.losses_of(rank)]
        for rank in replica if holders else ():
            lender = rank if rank in holders else holders[-1]
            changed[rank] = _with_passes_of(records[rank], records[lender], plan)
    return changed


def _with_passes_of(record: StepRecord, lender: StepRecord, plan: ReplayPlan) -> StepRecord:
    passes = [copy.copy(node.backward) for node in plan.losses_of(lender.rank).values()]
    passes[0].has_injected_inf = record.has_injected_inf
    for each in passes[1:]:
        each.has_injected_inf = False
    if record is lender:
        return replace(record, passes=passes)
    # The gradient that a stage is sent holds the loss scale, which its own scaler has to take out.
    divisors = {each.divisor: each for backward in record.passes for each in backward.unscalings}.values()
    for each in passes:
        each.unscalings = [replace(own, scale=each.loss.scale, by_other_scaler=False) for own in divisors]
    loop = loop_of(record)
    clips = [replace(own, scale=theirs.scale) for own, theirs in zip(loop.clips, loop_of(lender).clips, strict=False)]
    return replace(record, passes=passes, loop=replace(loop, clips=clips + loop.clips[len(clips) :]))


def with_common_names(records: list[StepRecord], names: list[dict[str, str]]) -> list[StepRecord]:
    """Rename each rank's weights, and have every record list those of all ranks."""
    changes = [{own: common for own, common in each.items() if own != common} for each in names]
    renamed = [_renamed(record, own) if own else record for record, own in zip(records, changes, strict=True)]
    shapes = {name: shape for record in renamed for name, shape in record.weights.shapes.items()}
    groups = []
    for index, group in enumerate(renamed[0].optimizer.groups):
        others = (each for record in renamed for each in record.optimizer.groups[index : index + 1])
        groups.append(replace(group, names=list(dict.fromkeys(name for each in others for name in each.names))))
    renamed[0] = replace(renamed[0], optimizer=replace(renamed[0].optimizer, groups=groups))
    return [replace(record, weights=replace(record.weights, shapes=shapes)) for record in renamed]


def without_digests(record: StepRecord, names: set[str]) -> StepRecord:
    """Return a record by which the ranks cannot be told apart on these weights."""
    weights = record.weights
    before, after = (
        {key: x for key, x in each.items() if key[0] not in names} for each in (weights.digests_before, weights.digests)
    )
    return replace(record, weights=replace(weights, digests_before=before, digests=after))


def _renamed(part: Any, names: Mapping[str, str]) -> Any:
    """Return a copy of any part of a record, with each of these names replaced wherever it stands."""
    if isinstance(part, str):
        return names.get(part, part)
    if is_dataclass(part) and not isinstance(part, type):
        return replace(part, **{each.name: _renamed(getattr(part, each.name), names) for each in fields(part)})
    if isinstance(part, dict):
        return {_renamed(key, names): _renamed(value, names) for key, value in part.items()}
    if isinstance(part, list | set | frozenset | tuple) and not isinstance(part, torch.Size):
        items = [_renamed(each, names) for each in part]
        is_named_tuple = isinstance(part, tuple) and type(part) is not tuple
        return type(part)(*items) if is_named_tuple else type(part)(items)
    return part
