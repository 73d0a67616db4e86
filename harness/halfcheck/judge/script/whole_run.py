"""The faults that no single step proves, since a script may do the same for a while on purpose."""

import math
from collections.abc import Iterator

from halfcheck.judge.script.facts import precision_of
from halfcheck.judge.script.loop import LOWEST_USUAL_LIMIT
from halfcheck.judge.verdict import Finding
from halfcheck.record.step import ShardKey, StepRecord
from halfcheck.words import some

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
            f"{f', at {passes[-1].place},' if passes else ''} has to be averaged over the ranks: wrap the model in "
            "DDP, and call the wrapper outside no_sync()"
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
            f"the loss depends on {some(cut)}, which the optimizer holds, but the graph is cut at "
            f"{last.weights.detached[cut[0]]}, so no gradient gets there. To freeze weights, even for a while, use "
            "requires_grad_(False) or torch.no_grad()"
        )
        yield Finding("gradient", ("no_gradient",), None, message, parameter=cut[0])


def precision_is_as_asked(history: Steps) -> Iterator[Finding]:
    last, used = history[-1][0], {name for records in history for name in records[0].computed_in}
    for asked, who in last.setup.asked.items() if used else ():
        if asked not in used:
            message = f"{who} is asked for {asked}, but the layers compute in {precision_of(used)} on {last.device}"
            yield Finding("precision", ("compute_dtype",), None, message)


def any_weight_has_a_gradient(optimizers: list[Steps]) -> Iterator[Finding]:
    """One optimizer may be idle on purpose, but not all of them."""
    records = [record for steps in optimizers for each in steps for record in each]
    if not any(record.passes or record.unseen or record.weights.reached & record.shapes.keys() for record in records):
        message = (
            f"the backward pass at {records[-1].weights.last_pass} reaches none of the weights that the optimizer from "
            f"{records[-1].created_at} holds: the loss has been cut off from them, or they are frozen"
        )
        yield Finding("gradient", ("no_gradient",), None, message)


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
    if share is not None and share > MOSTLY and not rate_may_rise(steps):
        dtypes = " and ".join(sorted(last.master_dtypes - {"fp32"}))
        message = (
            f"the optimizer from {last.created_at} updates {dtypes} weights, and rounding swallows {share:.0%} of "
            f"their update, even at the learning rate's peak of {peak_lr(steps):g}. Keep the trained weights in fp32"
        )
        yield Finding("update", ("swallowed",), None, message, parameter=next(iter(last.updates.due), None))


def swallowed(steps: Steps) -> float | None:
    """Return the share of the update, by its summed size, that is too small to change a half weight."""
    records = [record for records in steps for record in records]
    # A weight that starts at zero, as LoRA's second matrix does, takes every update until it has grown.
    grown = next((set(record.updates.due) for record in records if not record.skipped), set())
    # On the first step it does not show yet whether the rate is rising.
    later = records[len(steps[0]) :] or records
    sizes = [size for record in later for name, size in record.updates.due.items() if name in grown]
    due = sum(each[0] for each in sizes)
    return sum(each[1] for each in sizes) / due if due else None


def rate_may_rise(steps: Steps) -> bool:
    """Tell whether a learning rate is rising beyond any known peak, or is held below the one that it began with."""
    groups = zip(steps[-2:][0][0].groups, steps[-1][0].groups, strict=False)
    rates = ((before.peak_lr or 0, now.peak_lr or 0, now.first_lr or 0) for before, now in groups)
    return any(before < now or now < first for before, now, first in rates)


def peak_lr(steps: Steps) -> float:
    return max(group.peak_lr or 0 for group in steps[-1][0].groups)


def some_step_is_taken(steps: Steps) -> Iterator[Finding]:
    last = steps[-1][0]
    if all(records[0].skipped for records in steps) and last.scaler and last.scaler.scale < 1:
        message = (
            f"every step at {last.place} is skipped, down to a scale of {last.scaler.scale:g}: the forward pass "
            "overflows fp16 where fp32 does not. Use bf16, or keep the layer that overflows in fp32"
        )
        yield Finding("skip", ("always_skipped",), None, message)


def _first_difference(ranks: list[dict[ShardKey, int]]) -> tuple[int, str] | None:
    seen: dict[ShardKey, int] = {}
    pairs = ((rank, span, digest) for rank, digests in enumerate(ranks) for span, digest in digests.items())
    return next(((rank, span[0]) for rank, span, digest in pairs if seen.setdefault(span, digest) != digest), None)
