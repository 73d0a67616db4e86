"""The checks on a step's dtypes, weights and optimizer state, and on the agreement of its ranks."""

import math
from collections.abc import Iterator
from functools import cache

import torch

from halfcheck.judge.script.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.record.step import StepRecord
from halfcheck.spec.precision import roundoff

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Muon's polynomial, which it applies five times
# Muon computes in bf16, with five products in each of its five rounds.
MUON_ERROR = 25 * roundoff(torch.bfloat16)


def ranks_agree(facts: Facts) -> Iterator[Finding]:
    first = facts.first
    for record in facts.records[1:]:
        scaler = f" by {first.scaler.name}" if first.scaler else ""
        if record.skipped != first.skipped:
            who = f"rank {record.rank}" if record.skipped else "rank 0"
            message = f"the step at {first.place} is skipped{scaler} on {who}, and taken on another rank"
            yield facts.finding("ranks", "skipped_differs", message, rank=record.rank)
        elif record.next_scale != first.next_scale:
            message = f"the scale is {record.next_scale}, and {first.next_scale} on rank 0"
            yield facts.finding("ranks", "scale_differs", message, rank=record.rank)
        if (rates := _rates(record)) != _rates(first):
            message = f"the learning rates are {rates}, and {_rates(first)} on rank 0"
            yield facts.finding("ranks", "lrs_differs", message, rank=record.rank)


def buffers_keep_their_bits(facts: Facts) -> Iterator[Finding]:
    for name in sorted(facts.first.setup.rounded):
        message = "the framework rounded this buffer to half precision, and the model computes with it in fp32"
        yield facts.finding("precision", "buffer_rounded", message, name)


def weights_are_current(facts: Facts) -> Iterator[Finding]:
    first, fresh = facts.first, all(each.skipped for each in facts.earlier)
    for record in facts.records:
        copies = record.working_digests.items()
        for name in record.stale + [name for name, got in copies if first.working_digests.get(name, got) != got]:
            message = f"before the step at {record.place}{_when(record)}, the layers ran on other weights than the "
            message += "optimizer holds. "
            if record.managed:
                message += "The step puts those in their place, which undoes whatever was loaded or set by hand"
            elif record.working_digests:
                message += "They have to be copied from the masters after each step"
            else:
                message += "An autocast context that spans steps keeps its casts: enter it anew for each forward pass"
            signature = "stale_at_start" if fresh else "stale_weights"
            as_if = "dummy_step" if record.dummy_step else None
            yield facts.finding("cast", signature, message, name, rank=record.rank, as_if=as_if)


def checkpoint_was_loaded(facts: Facts) -> Iterator[Finding]:
    for record in facts.records if not facts.earlier else ():
        for name in record.not_loaded:
            message = "loading a checkpoint did not give this weight the checkpoint's value, so training starts without"
            yield facts.finding("resume", "masters_differ", message, name, rank=record.rank)


def nothing_came_before(facts: Facts) -> Iterator[Finding]:
    if name := facts.first.dummy_step:
        message = "before any step, its step count is 1"
        yield facts.finding("update", "counted_at_start", message, name, as_if="dummy_step")


def update_follows_the_gradient(facts: Facts) -> Iterator[Finding]:
    for record in facts.records:
        for signature, name, message in record.updates.wrong:
            where = f", in the step at {record.place}{_when(record)}"
            yield facts.finding("update", signature, message + where, name, rank=record.rank)


def state_is_finite(facts: Facts) -> Iterator[Finding]:
    if facts.spoiled and not facts.findings and facts.true.finite:
        (kind, name), first = facts.spoiled, facts.first
        overflowed = not all(x.isfinite().all() for x in facts.applied.values())
        why = "the gradient overflowed, and no scaler skipped the step" if overflowed else "its gradient was finite"
        message = f"its {kind} is not finite after the step at {first.place}, which is healthy in fp32: {why}"
        yield facts.finding("update", "not_finite", message, name)


def muon_is_orthogonal(facts: Facts) -> Iterator[Finding]:
    """Whatever the gradient, Muon's polynomial takes its largest singular value into a narrow band."""
    for name, move in facts.joined([record.moves for record in facts.records]).items():
        if move.dim() < 2 or not facts.true.gradients.get(name, torch.zeros(1)).any():
            continue
        matrix = move.flatten(1)
        size = torch.linalg.matrix_norm(matrix, 2).item() / math.sqrt(max(1, len(matrix) / matrix.shape[1]))
        low, high = _muon_band(min(matrix.shape))
        if not low <= size <= high:
            clipping = "with" if facts.first.clips else "without"
            message = (
                f"the update is not Muon's: its largest singular value is {size:.3g} times the learning rate, "
                f"where Muon gives {low:.2g} to {high:.2g}; the step at {facts.first.place} is {clipping} clipping"
            )
            yield facts.finding("update", "not_orthogonal", message, name)


def rates_keep_their_proportion(facts: Facts) -> Iterator[Finding]:
    rates, peaks = _rates(facts.first), facts.first.peak_rates
    shares = [(rate or 0) / peak for rate, peak in zip(rates, peaks, strict=False) if peak]
    if not all(math.isclose(share, shares[0], rel_tol=roundoff(torch.float32)) for share in shares):
        message = f"the learning rates are {rates}, though the scheduler is to take the groups to {peaks}"
        yield facts.finding("schedule", "wrong_lr", message)


def _when(record: StepRecord) -> str:
    return ", after a checkpoint was loaded" * record.loaded


def _rates(record: StepRecord) -> list[float | None]:
    return [group.lr for group in record.groups]


@cache
def _muon_band(rank: int) -> tuple[float, float]:
    values, (a, b, c) = torch.linspace(rank**-0.5, 1, 1000), NEWTON_SCHULZ
    for _ in range(5):
        values = a * values + b * values**3 + c * values**5
    # A smaller singular value may overtake the largest, up to the polynomial's own peak.
    peak = max(a * x + b * x**3 + c * x**5 for x in torch.linspace(0, 1, 1000).tolist())
    return values.min().item() * (1 - MUON_ERROR), peak * (1 + MUON_ERROR)
