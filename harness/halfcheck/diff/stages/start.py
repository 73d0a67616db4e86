"""The stage of the weights at the start."""

import math

from halfcheck.diff import alignment, gaps
from halfcheck.diff.gaps import Gap
from halfcheck.diff.pair import StepPair
from halfcheck.diff.runs import RunStep
from halfcheck.diff.stages.draws import unseeded
from halfcheck.diff.stages.parting import Obstacle, Parting, describe, of_gaps
from halfcheck.words import some

RELATED = 0.5  # weights that were drawn independently are the root of 2 apart
HOW_TO_REACH = "give that run a --skip or --steps with which it covers the other's first step"


def same_weights_train(pair: StepPair) -> Parting | Obstacle | None:
    for side in pair.sides:
        other = pair.other(side)
        names = [name for name, weight in side.weights.items() if name not in pair.sizes and _moves(side, name)]
        if names and any(name in step.weights for step in other.run.steps for name in names):
            return Obstacle(
                "other_optimizers",
                f"{side.label} steps {some(names)} here, and {other.label} in another step. Give both runs the same "
                "optimizers, and step them in the same order",
            )
        if names:
            has_them = all(name in other.run.fingerprint.shapes for name in names)
            how = "keeps frozen" if has_them else "does not train, or has in another shape or tied to another weight"
            return Parting(
                "start", "other_weights", f"{side.label} trains {some(names)}, which {other.label} {how}", (*names,)
            )
    return None


def same_start(pair: StepPair) -> Parting | Obstacle | None:
    found = [gap for gap in pair.weight_gaps if gap.name not in pair.growth.last]
    wrong = gaps.beyond(found)
    if not wrong or pair.ends_alike:  # a script may make a part of the update itself, just before the step
        return None
    words = f"the weights at the start differ {describe(found)}"
    if pair.resumed:
        message = f"{words}. The checkpoint from which {pair.resumed.label} began lacks or changes them"
        if len(wrong) > len(found) / 2:
            message += f", or is not one that {pair.other(pair.resumed).label} itself wrote"
        return of_gaps("start", "lost_weights", message, found)
    is_related = gaps.total_share(wrong) < RELATED
    if is_related and (obstacle := _out_of_reach(pair)):
        return obstacle
    if not is_related and (obstacle := unseeded(pair, "begin at different weights")):
        return obstacle
    return of_gaps("start", "other_start", f"{words}. {_why_other_start(pair, is_related)}", found)


def same_frozen_weights(pair: StepPair) -> Parting | Obstacle | None:
    if pair.growth.steps:
        return None
    one, two = (side.run.fingerprint for side in pair.sides)
    found: list[Gap] = []
    for name in (name for name in one.frozen if name in two.frozen):
        size = one.size_of(name)
        allowed = gaps.storage_error((one.frozen_in, two.frozen_in), one.frozen[name].norm, size)
        found.append(gaps.between(name, size, one.frozen[name], two.frozen[name], allowed))
    # One that the loss does not read may differ, and so may a moving average that was taken at another step.
    if not (gaps.beyond(found) and pair.gradient_differs) or pair.resumed:
        return None
    parting = of_gaps("start", "other_start", f"frozen weights differ {describe(found)}", found)
    return unseeded(pair, "have different frozen weights") or parting


def _moves(side: RunStep, name: str) -> bool:
    return any(step.weights[name].update.norm for step in side.run.steps if name in step.weights)


def _out_of_reach(pair: StepPair) -> Obstacle | None:
    """Tell a run that began at a later point of the same training from one that began elsewhere."""
    for side in pair.sides:
        other = pair.other(side)
        last = other.run.steps[-1]
        covered = f"{other.label} covers steps {other.run.steps[0].number} to {last.number}"
        if all(
            name in last.weights and last.weights[name].update.checksum == weight.before.checksum
            for name, weight in side.weights.items()
        ):
            return Obstacle(
                "out_of_reach",
                f"{side.label} begins just where the other run was stopped. {covered}; run it with more --steps",
            )
        count, other_count = alignment.count_of(side) or 0, alignment.count_of(other) or math.inf
        if count > other_count and any(weight.had_state for weight in side.weights.values()):
            return Obstacle(
                "out_of_reach",
                f"{side.label} begins after {count - 1} steps of its optimizer, and {covered}; {HOW_TO_REACH}",
            )
    if any(side.run.fingerprint.unwatched for side in pair.sides):
        return Obstacle(
            "out_of_reach",
            "the weights are apart already after the steps of --skip, and rounding alone may have done that. Leave "
            "out --skip, or start both runs from one checkpoint",
        )
    return None


def _why_other_start(pair: StepPair, is_related: bool) -> str:
    seeds = [side.run.fingerprint.seed for side in pair.sides]
    if is_related:
        return (
            "They are near each other, as two checkpoints of one model are. If one run was resumed from the other, "
            f"which did not get that far, {HOW_TO_REACH}"
        )
    if seeds[0] != seeds[1]:
        return f"The seed is {seeds[0]} in {pair.one.label}, and {seeds[1]} in {pair.two.label}"
    return "The runs load other weights, or draw them in another way or order"
