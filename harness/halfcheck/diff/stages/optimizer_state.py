"""The stage of the optimizer's state, with its settings and the loss scale."""

from halfcheck.diff import gaps
from halfcheck.diff.gaps import Gap, norm_of
from halfcheck.diff.pair import StepPair
from halfcheck.diff.stages.parting import DiffStage, Parting, describe, of_gaps
from halfcheck.replay import noise
from halfcheck.report.fingerprint import StoredGroup
from halfcheck.words import some

SHAPE_THE_STATE = ("betas", "momentum", "dampening", "amsgrad", "alpha", "rho", "centered")
SQUARE = 2  # a second moment doubles the relative error of its gradient


def same_loss_scale(pair: StepPair) -> Parting | None:
    """Runs from the start may choose their scales as they like, but a resumed one has to go on with the other's."""
    one, two = (side.step.loss_scale for side in pair.sides)
    if not (pair.resumed and one and two) or one == two:
        return None
    words = f"the loss scale is {one:g} in {pair.one.label} and {two:g} in {pair.two.label}"
    lost = "the steps that the scaler has counted towards its next growth" if pair.growth.steps else "the loss scale"
    return Parting("optimizer state", "lost_loss_scale", f"{words}. The checkpoint loses {lost}")


def state_is_kept(pair: StepPair) -> Parting | None:
    names = [name for name in pair.sizes if name not in pair.growth.last and is_same_optimizer(pair, name)]
    if not pair.both_taken:
        return None
    for side in pair.sides:
        other = pair.other(side)
        if lost := [name for name in names if other.weights[name].had_state and not side.weights[name].had_state]:
            keys = " and ".join(other.weights[lost[0]].state) or "state"
            whose = "" if len(lost) == len(names) else f" for {some(lost)}"
            message = f"the optimizer of {side.label} begins without its {keys}{whose}, which that of {other.label} has"
            if side == pair.resumed:
                message += ". The checkpoint loses the moments"
            return Parting("optimizer state", "lost_moments", message, tuple(lost))
    counts = {name: [weight.count for weight in pair.weights(name)] for name in names}
    if wrong := [name for name, (one, two) in counts.items() if None not in (one, two) and one != two]:
        words = " and ".join(f"{side.weights[wrong[0]].count} in {side.label}" for side in pair.sides)
        return Parting("optimizer state", "other_count", f"the optimizer's count of steps is {words}", tuple(wrong))
    return None


def same_settings(pair: StepPair) -> Parting | None:
    """Settings are facts. They act alike on every step, so they count even where one step's rounding hides them."""
    changes = {name: found for name in pair.sizes if (found := _changed_settings(pair, name))}
    if not changes:
        return None
    first = next(iter(changes.values()))
    names = [name for name, found in changes.items() if found == first]
    whose = "" if len(names) == len(pair.sizes) else f"for {some(names)}, "
    parts = [f"{key} is {one} in {pair.one.label} and {two} in {pair.two.label}" for key, (one, two) in first.items()]
    stage: DiffStage = "optimizer state" if first.keys() & SHAPE_THE_STATE else "update"
    message = f"{whose}the optimizer's {'; '.join(parts)}. If the script sets none, the defaults differ"
    return Parting(stage, "other_settings", message, tuple(names))


def same_state(pair: StepPair) -> Parting | None:
    if not pair.can_tell:
        return None
    by_key: dict[str, list[Gap]] = {}
    for received in pair.received_gaps:
        for key, gap in _state_gaps(pair, received).items():
            by_key.setdefault(key, []).append(gap)
    for key, found in by_key.items():
        if gaps.beyond(found):
            words = f"the gradients agree, but the optimizer's {key} differs {describe(found)}"
            if pair.resumed:
                return of_gaps("optimizer state", "lost_moments", f"{words}. The checkpoint has other moments", found)
            return of_gaps("optimizer state", "unexplained", words, found)
    return None


def groups_of(pair: StepPair, name: str) -> tuple[StoredGroup, StoredGroup]:
    one, two = (side.step.groups[side.weights[name].group] for side in pair.sides)
    return one, two


def is_same_optimizer(pair: StepPair, name: str) -> bool:
    one, two = groups_of(pair, name)
    return one.optimizer == two.optimizer


def _changed_settings(pair: StepPair, name: str) -> dict[str, tuple[str, str]]:
    one, two = groups_of(pair, name)
    if one.optimizer != two.optimizer:  # two classes without a rule may yet make the same update
        return {"kind": (one.optimizer, two.optimizer)} if one.has_rule and two.has_rule else {}
    keys = (key for key in one.settings if key in two.settings and one.settings[key] != two.settings[key])
    return {key: (one.settings[key], two.settings[key]) for key in keys if not _is_made_up_for(pair, name, key)}


def _is_made_up_for(pair: StepPair, name: str, key: str) -> bool:
    """Tell whether a weight decay differs by so much that it would have shown, and has not: it is made by hand."""
    one, two = groups_of(pair, name)
    if key != "weight_decay" or not pair.ends_alike:
        return False
    effect = abs(one.weight_decay - two.weight_decay) * (one.rate or 0.0) * pair.one.weights[name].before.norm
    return not effect or effect > noise.MARGIN * pair.update_rounding(name)


def _state_gaps(pair: StepPair, received: Gap) -> dict[str, Gap]:
    """The moments of SGD and Adam are sums of gradients or of their squares, so their errors follow from those.

    Any other state may magnify an error without bound, and is compared only while there is none.
    """
    name, growth, groups = received.name, pair.growth, groups_of(pair, received.name)
    decay = max(0.0 if group.is_decoupled else group.weight_decay for group in groups) * growth.drifts.get(name, 0.0)
    error = growth.largest_with(name, "error", received.allowed + noise.MARGIN * decay)
    gradient = growth.largest_with(name, "gradient", received.norm)
    if not (gradient and is_same_optimizer(pair, name) and (groups[0].has_rule or pair.has_same_inputs)):
        return {}
    rounding = noise.SCALAR_ROUNDINGS * (growth.steps + 1) * sum(gaps.unit(side.step.state_in) for side in pair.sides)
    share = rounding + (0.0 if pair.has_same_inputs else SQUARE * error / gradient)
    one, two = (weight.state for weight in pair.weights(name))
    found = {}
    for key in (key for key in one if key in two):
        largest = growth.largest_with(name, f"state {key}", max(norm_of(one[key]), norm_of(two[key])))
        underflow = gaps.storage_error((side.step.state_in for side in pair.sides), 0.0, pair.sizes[name])
        found[key] = gaps.between(name, pair.sizes[name], one[key], two[key], share * largest + underflow)
    return found
