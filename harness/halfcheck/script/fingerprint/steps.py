"""Describes one step of a script as the fingerprint stores it, apart from what replays have to measure."""

import math
from collections import defaultdict
from dataclasses import asdict, replace
from typing import Any

from halfcheck.judge.evidence import Evidence
from halfcheck.record.step import ParamGroup, StepRecord
from halfcheck.record.summaries import TOKEN_MODULUS, Draw, PassInputs
from halfcheck.report.fingerprint import BY_HAND, StoredClip, StoredGroup, StoredPass, StoredStep
from halfcheck.script.evidence import loop_of
from halfcheck.script.fingerprint import rows, tensors
from halfcheck.script.fingerprint.tensors import summaries_of
from halfcheck.spec.precision import coarsest, name_of
from halfcheck.spec.scenario import OWN_SETTINGS

# Optimizers keep counters and estimates in their groups too, so only entries with these names are taken for settings.
SETTINGS = {"weight_decay", "decoupled_weight_decay", "alpha", "centered", "rho"}.union(*OWN_SETTINGS.values())


def describe(evidence: Evidence, unwatched: int) -> StoredStep:
    records = evidence.records
    first, loop = records[0], loop_of(records[0])
    inputs = [each for record in _with_own_data(records) for each in summaries_of(record).passes]
    # Context parallelism cuts each row into pieces, which another run's rows cannot be held against.
    has_whole_rows = not (first.mesh and first.mesh.has("context"))
    masters = {name for record in records for name in record.precision.state.values()}
    working = {name for record in records for names in record.precision.working.values() for name in names}
    choices = [each.choices_hash for each in inputs if each.choices_hash is not None]
    clip = next((each for each in loop.clips if each.limit < math.inf), None)
    groups = zip(first.optimizer.groups, first.schedule.rates, summaries_of(first).hyperparameters, strict=True)
    return StoredStep(
        number=unwatched + first.number,
        place=loop.place,
        outcome="skipped" if any(record.update.skipped for record in records) else "taken",
        ranks=len(records),
        computed_in=coarsest([name_of(evidence.expected.dtype)]),
        weights_in=coarsest(masters | working),
        masters_in=coarsest(masters),
        state_in=coarsest(name for record in records for name in summaries_of(record).state_dtypes),
        passes=_passes(records, evidence.expected.loss_weights),
        rows=rows.join([part for each in inputs for part in each.rows]) if has_whole_rows else None,
        targets=(sum(each.targets for each in inputs), sum(each.targets_hash for each in inputs) % TOKEN_MODULUS),
        draws=_draws(inputs),
        choices=sum(choices) % TOKEN_MODULUS if choices else None,
        has_batch_norm=any(each.has_batch_norm for each in inputs),
        is_kinked=any(each.is_kinked for each in inputs),
        loss=None,
        loss_scale=first.scale.before,
        clip=StoredClip(limit=clip.limit, by_value=clip.by_value) if clip else None,
        edited_at=(loop.edit.place or "an unknown line") if loop.edit else None,
        scheduler_position=loop.scheduler_position,
        groups=[_group(first, *group) for group in groups],
        weights=tensors.weight_steps(records),
    )


def _with_own_data(records: list[StepRecord]) -> list[StepRecord]:
    """Return one record of each group of ranks that tensor parallelism gives the same data."""
    axes = [axis for axis in records[0].mesh.axes if axis.role == "tensor"] if records[0].mesh else []
    repeating = {rank for axis in axes for group in axis.groups for rank in group[1:]}
    return [record for record in records if record.rank not in repeating]


def _passes(records: list[StepRecord], loss_weights: list[list[float]]) -> list[StoredPass]:
    passes = []
    ranks = records[0].mesh.first_losses if records[0].mesh else range(len(records))
    for record, weights in ((records[rank], loss_weights[rank]) for rank in ranks):
        for each, inputs, weight in zip(record.passes, summaries_of(record).passes, weights, strict=False):
            targets = each.loss.targets or inputs.targets or sum(len(part.marks) for part in inputs.rows)
            is_one_mean = each.loss.reductions == ["mean"] or bool(each.loss.targets)
            total = weight * each.loss.totals[0][0] if is_one_mean and any(each.loss.totals) else math.nan
            passes.append(StoredPass(targets=targets, weight=total / len(ranks) if math.isfinite(total) else None))
    return passes


def _draws(inputs: list[PassInputs]) -> list[Draw]:
    """Return one draw for each place and use, with the sum of the checksums of all that were made there."""
    sums: dict[Draw, int] = defaultdict(int)
    for draw in (draw for each in inputs for draw in each.draws):
        sums[replace(draw, checksum=0)] += draw.checksum
    return [replace(draw, checksum=checksum % 2**32) for draw, checksum in sums.items()]


def _group(record: StepRecord, group: ParamGroup, rate: float | None, entries: dict[str, Any]) -> StoredGroup:
    optimizer = record.optimizer.kind or BY_HAND
    if known := group.settings:
        optimizer = "SGD" if known.kind == "sgd" else "Adam"
        entries = {key: asdict(known)[key] for key in ("weight_decay", *OWN_SETTINGS[known.kind])}
        if known.weight_decay and known.kind != "sgd":
            entries["decoupled_weight_decay"] = known.kind == "adamw"
    settings = {key: _text(x) for key, x in entries.items() if key in SETTINGS}
    rate = rate if rate is not None and math.isfinite(rate) else None
    return StoredGroup(
        optimizer=optimizer,
        has_rule=bool(known),
        rate=rate,
        weight_decay=abs(float(entries.get("weight_decay", 0))),
        is_decoupled=not known or known.kind == "adamw",
        settings=settings,
    )


def _text(setting: Any) -> str:
    if isinstance(setting, tuple | list):
        return f"({', '.join(map(_text, setting))})"
    return str(setting) if isinstance(setting, bool) else f"{float(setting):.6g}"
