"""The stage of the clipping, and of whatever else changes a gradient on its way to the optimizer."""

import math

from halfcheck.diff import gaps
from halfcheck.diff.gaps import norm_of
from halfcheck.diff.pair import StepPair
from halfcheck.diff.runs import RunStep
from halfcheck.diff.stages.parting import Parting, describe, of_gaps
from halfcheck.report.fingerprint import StoredStep
from halfcheck.spec.objective import is_same_factor


def same_received_gradient(pair: StepPair) -> Parting | None:
    found = pair.received_gaps
    if not pair.can_tell:
        return None
    if not gaps.beyond(found):
        return _other_limit(pair)
    norms = " and ".join(f"{_norm(side, 'received'):.4g} in {side.label}" for side in pair.sides)
    how = ", and ".join(f"{side.label} {_treatment(side.step)}" for side in pair.sides)
    words = (
        f"the gradients agree after the backward passes, with a norm of {_norm(pair.one, 'gradient'):.4g}, but those "
        f"that the optimizers get differ {describe(found)}. Their norm is {norms}: {how}"
    )
    if pair.one.step.clip != pair.two.step.clip:
        return of_gaps("clipping", "other_limit", words, found)
    if any(side.step.edited_at for side in pair.sides):
        is_on_all = len(gaps.beyond(found)) > len(found) / 2
        return of_gaps("clipping" if is_on_all else "gradient", "edited_by_hand", words, found)
    return of_gaps(
        "clipping",
        "other_norm",
        f"{words}. One may clip only some weights, each weight by itself, or by another norm",
        found,
    )


def describe_clip(step: StoredStep) -> str:
    return f"by {'value' if step.clip.by_value else 'norm'} at {step.clip.limit:g}" if step.clip else "none"


def _other_limit(pair: StepPair) -> Parting | None:
    """Limits are facts. Two that both cut the gradient differ however close they are."""
    one, two = (side.step.clip for side in pair.sides)
    if not (one and two) or one.by_value or two.by_value or is_same_factor(one.limit, two.limit):
        return None
    norms = [_norm(side, "received") for side in pair.sides]
    if is_same_factor(*norms) or not all(map(is_same_factor, norms, (one.limit, two.limit))):
        return None
    words = ", and ".join(f"{side.label} {_treatment(side.step)}" for side in pair.sides)
    return Parting("clipping", "other_limit", words, size=1 - min(norms) / max(norms))


def _norm(side: RunStep, part: str) -> float:
    return math.hypot(*(norm_of(getattr(weight, part)) for weight in side.weights.values()))


def _treatment(step: StoredStep) -> str:
    ways = [f"clips {describe_clip(step)}"] if step.clip else []
    if step.edited_at:
        ways.append(f"changes the gradients by hand at {step.edited_at}")
    return " and ".join(ways) or "does not clip"
