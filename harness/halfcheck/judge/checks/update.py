"""The checks on the update: given the gradient that was applied, all else is what the fp32 optimizer gives."""

from collections.abc import Iterator

from halfcheck.judge import half_weights
from halfcheck.judge.facts import Facts
from halfcheck.judge.gradient import shards
from halfcheck.judge.verdict import Finding
from halfcheck.optimizers import muon
from halfcheck.optimizers.deviations import Deviation
from halfcheck.spec.precision import is_finite
from halfcheck.spec.state_kinds import MASTER, STEP_COUNT
from halfcheck.tensors.store import is_zero

SIGNATURES = ["wrong_master", "wrong_moment", "not_orthogonal", "step_count"]


def is_the_start(facts: Facts) -> bool:
    return facts.first.early_changes is not None


def is_orthogonalized(facts: Facts) -> bool:
    return facts.was_applied and bool(facts.first.update.orthogonalized)


def nothing_has_moved_at_the_start(facts: Facts) -> Iterator[Finding]:
    for change in facts.first.early_changes or []:
        if change.kind == STEP_COUNT:
            signature, what = "counted_at_start", f"is {change.amount:.0f}"
        elif change.kind == MASTER:
            signature, what = "moved_at_start", f"is off by {change.amount:.3g}"
        else:
            signature, what = "moved_at_start", "is not zero"
        as_if = "dummy_step" if change.fits_dummy_step else None
        message = f"before any step, its {change.kind} {what}"
        yield facts.finding(signature, message, change.weight, rank=0, as_if=as_if)


def state_is_finite(facts: Facts) -> Iterator[Finding]:
    broken = facts.first_non_finite
    if not broken or facts.found_in("skip", "gradient") or facts.has_bypassed_scaler:
        return
    message = f"its {broken.kind} is not finite after a healthy step{facts.at_place}"
    gradients = facts.first.gradients
    if gradients and gradients.observed and not all(map(is_finite, facts.gradient.applied.values())):
        message += ": the gradient is finite in fp32 but overflowed here, and no scaler skipped the step"
    yield facts.finding("not_finite", message, broken.weight, rank=0, tags=(broken.kind,))


def update_follows_the_optimizer(facts: Facts) -> Iterator[Finding]:
    orthogonalized = {name for group in facts.first.optimizer.groups if group.orthogonalizes for name in group.names}
    for record in facts.records:
        for count in record.update.wrong_counts:
            message = f"its step count is {count.count_now}, expected {count.expected}{facts.in_the_step}"
            yield facts.finding("step_count", message, count.weight, rank=record.rank, tags=facts.tags)
        for deviation in record.update.deviations:
            signature = "wrong_master" if deviation.kind == MASTER else "wrong_moment"
            yield facts.finding(
                "not_orthogonal" if deviation.weight in orthogonalized else signature,
                _describe(deviation, facts) + facts.in_the_step,
                deviation.weight,
                rank=record.rank,
                ratio=deviation.ratio,
                tags=(*facts.tags, *_tags_of(deviation)),
            )


def orthogonalized_updates_have_their_size(facts: Facts) -> Iterator[Finding]:
    """Whatever the gradient, orthogonalizing takes its largest singular value into a narrow band."""
    shapes, true = facts.first.weights.shapes, facts.fp32.result.gradients
    for name, move in shards.join([record.update.orthogonalized for record in facts.records], shapes).items():
        if len(shapes[name]) < 2 or name not in true or is_zero(true.kept[name]):
            continue
        matrix = move.view(shapes[name]).flatten(1)
        size, (low, high) = muon.size_of(matrix), muon.band(min(matrix.shape))
        if not low <= size <= high:
            message = (
                f"the update is not Muon's: its largest singular value is {size:.3g} times the learning rate, "
                f"where Muon gives {low:.2g} to {high:.2g}{facts.in_the_step}"
            )
            yield facts.finding("not_orthogonal", message, name, tags=facts.tags)


def stochastic_rounding_is_unbiased(facts: Facts) -> Iterator[Finding]:
    """Rounding at random lets any one weight stay where it is, but together they have to move as in fp32."""
    for name, bias in half_weights.biases_so_far(facts.steps).items():
        if not abs(bias.shortfall) <= bias.allowed:
            message = (
                f"so far the weights have moved by {bias.due - bias.shortfall:.4g} spacings of their dtype in all, "
                f"where rounding at random gives {bias.due:.4g}, give or take {bias.allowed:.3g}"
            )
            yield facts.finding("biased_rounding", message, name, rank=0)


def _describe(deviation: Deviation, facts: Facts) -> str:
    error, explained = f"off by {deviation.error:.3g}", f"rounding explains {deviation.allowed:.3g}"
    if deviation.method == "missing":
        return f"it had a gradient, yet the optimizer made no {deviation.kind} for it"
    if deviation.method == "received":
        return f"the update is not that of the gradient which the optimizer was given: {error}, where {explained}"
    if deviation.method == "rule":
        message = f"its {deviation.kind} is {error} from the fp32 optimizer's; {explained}"
        if deviation.within_a_spacing and facts.expected.dtypes and not facts.expected.stochastic_rounding:
            message += '. If the optimizer rounds at random, declare Policy(rounding="stochastic")'
        return message
    size = "not" if deviation.ratio is None else f"{deviation.ratio:.3g} times as large as"
    message = f"its update is {size} that of the same optimizer in plain PyTorch, and {error}; {explained}"
    treatments = {"clipped": deviation.clipped, "divided by the loss scale": deviation.unscaled}
    if treated := [words for words, applies in treatments.items() if applies]:
        message += f", as if the update had been {' and '.join(treated)}"
    return message


def _tags_of(deviation: Deviation) -> tuple[str, ...]:
    if deviation.unscaled:
        return (deviation.kind, "update_unscaled")
    return (deviation.kind, "update_clipped") if deviation.clipped else (deviation.kind,)
