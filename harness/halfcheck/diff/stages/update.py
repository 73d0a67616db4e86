"""The stage of the update.

An optimizer may turn the least error into a whole step, as Adam does where a gradient is all rounding. So updates are
compared element by element only while the optimizers have had the very same inputs. After that they are compared by
their descent, the inner product with the gradient, to which such elements add next to nothing.
"""

import math

from halfcheck.diff import gaps
from halfcheck.diff.gaps import Gap
from halfcheck.diff.pair import StepPair
from halfcheck.diff.stages.optimizer_state import groups_of
from halfcheck.diff.stages.parting import Parting, describe, of_gaps
from halfcheck.replay import noise, sketch
from halfcheck.report.fingerprint import TensorMark


def same_update(pair: StepPair) -> Parting | None:
    if not pair.can_tell:
        return None
    found = [_by_descent(pair, received) for received in pair.received_gaps]
    if pair.has_same_inputs:
        found = [_by_elements(pair, name) for name in pair.sizes]
    if not (wrong := gaps.beyond(found)) or pair.ends_alike:
        return None
    norms = [math.hypot(*(side.weights[gap.name].update.norm for gap in wrong)) for side in pair.sides]
    sizes = " and ".join(f"{norm:.4g} in {side.label}" for side, norm in zip(pair.sides, norms, strict=True))
    words = f"the gradients and the learning rates agree, but the update differs {describe(found)}. Its norm is {sizes}"
    one, two = groups_of(pair, wrong[0].name)
    if one.optimizer != two.optimizer:
        return of_gaps(
            "update", "other_optimizer", f"{words}. It comes from {one.optimizer} and {two.optimizer}", found
        )
    if pair.resumed:
        return of_gaps("update", "lost_moments", f"{words}. The checkpoint loses some state of the optimizer", found)
    return of_gaps("update", "unexplained", words, found)


def nothing_between_steps(pair: StepPair) -> Parting | None:
    """Find weights that only one of the runs has changed since its last step."""
    found: dict[str, list[Gap]] = {side.label: [] for side in pair.sides}
    for stored in pair.weight_gaps:
        name = stored.name
        if name not in pair.growth.last:
            continue
        changed = [
            (side, last)
            for side, last in zip(pair.sides, pair.growth.last[name], strict=True)
            if side.weights[name].before.checksum != last.update.checksum
        ]
        if len(changed) == 1:
            ((side, last),) = changed
            now = side.weights[name].before
            left = TensorMark.of(now.norm, last.before.sketch + last.update.sketch)
            found[side.label].append(gaps.between(name, pair.sizes[name], left, now, stored.allowed))
    for label, own in found.items():
        if gaps.beyond(own) and not pair.ends_alike:
            message = f"since the last step, only {label} has changed weights outside its optimizer: {describe(own)}"
            return of_gaps("update", "changed_between_steps", message, own)
    return None


def _by_elements(pair: StepPair, name: str) -> Gap:
    one, two = (weight.update for weight in pair.weights(name))
    allowed = _own_rounding(pair, name) * max(one.norm, two.norm) + pair.update_rounding(name)
    return gaps.between(name, pair.sizes[name], one, two, allowed)


def _by_descent(pair: StepPair, received: Gap) -> Gap:
    name, growth = received.name, pair.growth
    one, two = pair.weights(name)
    update = growth.largest_with(name, "update", max(one.update.norm, two.update.norm))
    error = growth.largest_with(name, "error", received.allowed)
    # An error in the gradient counts once by itself, and once through the update that it brings about.
    allowed = 2 * update * error + (_own_rounding(pair, name) * update + pair.update_rounding(name)) * received.norm
    if sketch.is_sketched(pair.sizes[name]):
        apart = gaps.between(name, pair.sizes[name], one.update, two.update, 0.0).distance
        allowed += sketch.ERROR * apart * received.norm
    distance = abs(one.descent - two.descent)
    return Gap(name, distance, distance, allowed, max(abs(one.descent), abs(two.descent)))


def _own_rounding(pair: StepPair, name: str) -> float:
    """Return the share of an update that an optimizer's own arithmetic can be off by."""
    one, two = groups_of(pair, name)
    dtypes = [dtype for side in pair.sides for dtype in (side.step.state_in, side.step.masters_in)]
    is_same_code = pair.has_same_inputs and one.optimizer == two.optimizer and pair.is_dealt_alike
    if not (is_same_code or (one.has_rule and two.has_rule)):
        dtypes.append("bf16")  # it may compute in that, as Muon does
    return noise.MARGIN * noise.SCALAR_ROUNDINGS * max(map(gaps.unit, dtypes))
