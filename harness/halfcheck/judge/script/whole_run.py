"""The faults that no single step proves, since a script may do the same for a while on purpose."""

import math
from collections.abc import Iterator

from halfcheck.judge.script.facts import some
from halfcheck.judge.script.loop import LOWEST_USUAL_LIMIT
from halfcheck.judge.verdict import Finding
from halfcheck.trace.events import Span, StepRecord

Steps = list[list[StepRecord]]  # of one optimizer, by step and rank
MOSTLY = 0.5
FEWEST_EDITS = 3  # from which a pattern is read


def ranks_stay_together(steps: Steps) -> Iterator[Finding]:
    """Ranks that a script brings together again, as local SGD does, have not drifted."""
    apart = [_first_difference([record.digests for record in records]) for records in steps]
    began_apart = [_first_difference([record.started_at for record in records]) for records in steps]
    if not apart[-1] or any(before and not after for before, after in zip(apart, began_apart[1:], strict=False)):
        return
    number, (rank, name) = next((at, each) for at, each in enumerate(apart, 1) if each)
    if began_apart[0]:
        why = "they start from different weights. Seed all ranks alike, or broadcast the weights from rank 0"
    else:
        passes = steps[number - 1][0].passes
        why = (
            f"they step at {steps[0][0].place} on different gradients. The last backward pass"
            f"{f', at {passes[-1].place},' if passes else ''} has to be averaged over the ranks: call the wrapped "
            "model, outside no_sync()"
        )
    yield Finding("ranks", ("masters_differ",), number, f"the ranks drift apart: {why}", rank, name)


def optimizer_holds_the_model(steps: Steps) -> Iterator[Finding]:
    last = steps[-1][0]
    if stale := [name for name in last.shapes if all(name in record.weights.replaced for record in steps[-1])]:
        message = (
            f"the optimizer from {last.created_at} holds weights that the model has since replaced ({some(stale)}), "
            f"so {some(sorted(last.weights.unheld))} never train. Make the optimizer after the model is final"
        )
        yield Finding("update", ("replaced_weights",), None, message)


def gradients_reach_the_weights(steps: Steps) -> Iterator[Finding]:
    last, reached = steps[-1][0], set().union(*(record.weights.reached for record in steps[-1]))
    if cut := [name for name in last.shapes if name in last.weights.detached and name not in reached]:
        message = (
            f"the loss depends on {some(cut)}, which the optimizer holds, but the detach at "
            f"{last.weights.detached[cut[0]]} lets no gradient through. Remove it, or freeze what is not to train"
        )
        yield Finding("gradient", ("no_gradient",), None, message, parameter=cut[0])


def gradients_are_used(steps: Steps) -> Iterator[Finding]:
    """A script may throw away a bad batch now and then, but not on every step."""
    first = steps[0][0]
    if all(records[0].discarded for records in steps):
        what = f"{len(first.discarded)} of {len(first.discarded) + len(first.passes)} backward passes"
        message = (
            f"the gradient of {what} at {first.discarded[0]} is cleared before the step at {first.place} can use it. "
            "Call zero_grad() once for each step, before its first backward pass"
        )
        yield Finding("gradient", ("accumulation_lost" if first.passes else "cleared",), None, message)


def own_clipping_comes_after_unscaling(steps: Steps) -> Iterator[Finding]:
    """Clipping by hand shows as a change that evens out the norm, at a level far too low for scaled gradients."""
    taken = [records[0] for records in steps if not records[0].skipped]
    edits = [x.edit for x in taken if x.edit and x.edit.scaled and x.unscaled and x.scaler and x.edit.after]
    if len(edits) < max(len(taken), FEWEST_EDITS) or not (scaler := taken[0].scaler):
        return
    before, after = ([math.log(getattr(edit, when) or 1) for edit in edits] for when in ("before", "after"))
    low = all(edit.after < min(edit.before, LOWEST_USUAL_LIMIT * scaler.scale) for edit in edits)
    if low and max(after) - min(after) < MOSTLY * (max(before) - min(before)):
        message = (
            f"before the step at {taken[0].place}, the script cuts the gradients to a norm of {edits[0].after:.3g} "
            f"while they are still scaled by {scaler.scale:g}. Call scaler.unscale_(optimizer) first"
        )
        yield Finding("gradient", ("clipped_while_scaled",), None, message)


def updates_survive_rounding(steps: Steps) -> Iterator[Finding]:
    share, last = swallowed(steps), steps[-1][0]
    if share is not None and share > MOSTLY and not still_warming_up(steps):
        dtypes = " and ".join(sorted(last.master_dtypes - {"fp32"}))
        peak = max(group.peak_lr or 0 for group in last.groups)
        message = (
            f"the optimizer from {last.created_at} updates {dtypes} weights, and rounding swallows {share:.0%} of "
            f"their update, even at the learning rate's peak of {peak:g}. Keep the trained weights in fp32"
        )
        yield Finding("update", ("swallowed",), None, message, parameter=next(iter(last.updates.due), None))


def swallowed(steps: Steps) -> float | None:
    """Return the share of the update, by its summed size, that is too small to change a half weight."""
    records = [record for records in steps for record in records]
    # A weight that starts at zero, as LoRA's second matrix does, takes every update until it has grown.
    grown = next((set(record.updates.due) for record in records if not record.skipped), set())
    sizes = [size for record in records for name, size in record.updates.due.items() if name in grown]
    due = sum(each[0] for each in sizes)
    return sum(each[1] for each in sizes) / due if due else None


def still_warming_up(steps: Steps) -> bool:
    """Tell whether a learning rate is rising beyond any peak that is known."""
    peaks = [[group.peak_lr or 0 for group in records[0].groups] for records in steps[-2:]]
    return any(now > before for before, now in zip(peaks[0], peaks[-1], strict=False))


def some_step_is_taken(steps: Steps) -> Iterator[Finding]:
    last = steps[-1][0]
    if all(records[0].skipped for records in steps) and last.scaler and last.scaler.scale < 1:
        message = (
            f"every step at {last.place} is skipped, down to a scale of {last.scaler.scale:g}: the forward pass "
            "overflows fp16 where fp32 does not. Use bf16, or keep the layer that overflows in fp32"
        )
        yield Finding("skip", ("always_skipped",), None, message)


def _first_difference(ranks: list[dict[Span, int]]) -> tuple[int, str] | None:
    seen: dict[Span, int] = {}
    pairs = ((rank, span, digest) for rank, digests in enumerate(ranks) for span, digest in digests.items())
    return next(((rank, span[0]) for rank, span, digest in pairs if seen.setdefault(span, digest) != digest), None)
