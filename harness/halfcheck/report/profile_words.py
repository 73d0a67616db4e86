"""The sentences of a profile, which the terminal and the page share."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from halfcheck.report.faults import counted, percent
from halfcheck.report.profile import Figures, GradientProfile, HalfTensor, PlaceCost, Profile, Proportion, Ranges, Span
from halfcheck.words import some

BIASED = 0.25  # the share of the squared error from which its repeating or shrinking part is called a bias
FEWEST_STEPS = 3
NO_GAIN = 0.9  # of the present distance
UNEXPLAINED = 2  # times the distance of a replay
TIGHT = 2  # bits of headroom, which later steps may well use up
NEXT_TO_NONE = 0.005  # a share that is printed as 0%
MOST_WEIGHTS = 4  # kinds of weight that are listed


def remarks(profile: Profile) -> Iterator[str]:
    if profile.is_autocast_forced:
        yield "The script computes in fp32, so its models were run under autocast, and handed it their results in fp32."
    elif profile.as_format:
        yield f"This part predicts {profile.as_format}. The verdict at the end is of the script as it ran."
    if profile.is_compiled:
        yield "Compiled code counts as one place, and rounds here as eager code does. Pass --eager to see its lines."
    if profile.overflow:
        yield "In fp16 the forward pass overflows, so there is no gradient to hold against that of fp32."
    elif not profile.gradients and profile.as_format:
        yield "No step was profiled. For a script in fp32, --as needs a model that is an nn.Module and is not sharded."
    elif not profile.gradients:
        yield "No step that was judged rounds to less than fp32. --as bf16 or --as fp16 tells what that would cost."


def headline(gradient: GradientProfile) -> str:
    verb = "would be" if gradient.is_predicted else "is"
    distance = gradient.distance
    return (
        f"In {gradient.dtype}, the gradient {verb} {percent(distance.whole)} from that of the same script wholly in "
        f"fp32. Its worst tensor, {distance.worst_tensor}, {verb} {percent(distance.worst)} off."
    )


def proportion(gradient: GradientProfile) -> Iterator[str]:
    if found := gradient.proportion:
        yield (
            f"The gradients of two batches are {percent(found.between_batches)} apart, and "
            f"{percent(found.worst_between_batches)} in that tensor."
        )
    if found and found.steps >= FEWEST_STEPS:
        yield _bias_or_noise(found, gradient.distance.worst)
    else:
        yield f"It takes {FEWEST_STEPS} steps to tell a bias from noise."
    if gradient.keeps_choices:
        yield "Each max, top-k or sort is held to the script's choices. In fp32 some would differ, which adds to this."
    if gradient.has_free_kinks:
        yield (
            "The script has kinks, such as an abs, clamp or amax. One element that rounding tips over a kink can make "
            "a harmless place look dear, so try another --seed unless a warning names that place."
        )
    if gradient.places and gradient.places[0].is_weightless and gradient.places[0].share > 0.5:
        yield "The dearest place depends on no weight, so an input gets the same error however long training lasts."
    actual, replayed = gradient.distance, gradient.replayed
    if actual.worst > UNEXPLAINED * replayed.worst and actual.whole > UNEXPLAINED * replayed.whole:
        yield (
            f"All places together put it only {both(replayed)} off. The rest arises where no tape sees it: inside a "
            "kernel, or where a framework adds gradients."
        )


def remainder(place: PlaceCost, distance: Figures) -> str:
    """Say what would remain with a place in fp32. Other errors then fall differently, so it can be more than now."""
    is_gain = place.without.whole < NO_GAIN * distance.whole or place.without.worst < NO_GAIN * distance.worst
    return f"{both(place.without)} would remain{'' if is_gain else ', which is no gain'}"


def both(figures: Figures) -> str:
    return f"{percent(figures.whole)} / {percent(figures.worst)}"


def modules(place: PlaceCost) -> str:
    """Name the modules of a place, with one pattern for those that differ only in their numbers."""
    return some(_patterns(place.modules))


def state(tensors: list[HalfTensor]) -> Iterator[str]:
    kinds: dict[tuple[str, str], list[HalfTensor]] = defaultdict(list)
    for tensor in sorted(tensors, key=lambda tensor: -tensor.lost):
        kinds[tensor.kind, tensor.dtype].append(tensor)
    for (kind, dtype), own in sorted(kinds.items(), key=lambda item: item[0][0] != "weight"):
        if kind == "weight":
            yield from _weights(own)
            continue
        if own[0].lost < NEXT_TO_NONE:
            yield f"the {kind}, in {dtype}, loses next to none of its update"
            continue
        shares = " to ".join(dict.fromkeys(_share(each.lost) for each in (own[-1], own[0])))
        when = "" if kind.startswith("average") else " once it has settled, at any learning rate"
        yield f"the {kind}, in {dtype}, loses {shares} of its update{when}: {some(_patterns(x.name for x in own))}"


def ranges(found: Ranges, is_in_fp16: bool) -> Iterator[str]:
    """Yield the answer to whether the step survives in fp16, and then the layers that are nearest to each limit."""
    activations = [(layer.name, layer.activations) for layer in found.layers if layer.activations]
    gradients = [(layer.name, layer.gradients) for layer in found.layers if layer.gradients]
    if not activations:
        return
    name, span = min(activations, key=lambda each: each[1].headroom)
    scales = f"from {_power(found.lowest_scale)} to {_power(found.highest_scale)}"
    if not found.survives:
        yield f"This step does not survive in fp16: {name} reaches {span.largest:.3g}, and no loss scale mends that."
    elif found.lowest_scale > found.highest_scale:
        yield (
            f"This step survives in fp16 only in part: each loss scale up to {_power(found.highest_scale)} loses small "
            "gradients, and any larger overflows."
        )
    else:
        need = "needs no loss scaler" if found.lowest_scale <= 1 <= found.highest_scale else "needs a loss scaler"
        yield f"This step survives in fp16, and {need}: scales {scales} work."
    if span.headroom < 0 and found.survives:
        least = f"{name} overflows at {span.largest:.3g}, but what follows absorbs the infinity"
    else:
        tight = ", which later steps may use up" if 0 <= span.headroom < TIGHT else ""
        least = f"the least headroom is {span.headroom:.1f} bits, in {name}{tight}"
    yield f"Activations: {least}. {_flushed(activations)}"
    if gradients:
        name, span = min(gradients, key=lambda each: each[1].headroom)
        whose = "the" if is_in_fp16 else "a"
        yield (
            f"Gradients, under {whose} loss scale of {_power(found.scale)}: the least headroom is {span.headroom:.1f} "
            f"bits, in {name}. {_flushed(gradients)}"
        )


def fp8_casts(profile: Profile) -> Iterator[str]:
    for cast in profile.fp8_casts:
        direction = "backward" if cast.in_backward else "forward"
        yield (
            f"the cast to {cast.dtype} at {cast.place}, in the {direction} pass, has {-math.log2(cast.reach):.1f} bits "
            f"of headroom, flushes {_share(cast.flushed)} of the elements to zero, and loses {percent(cast.error)} of "
            "the norm"
        )


def _bias_or_noise(found: Proportion, error: float) -> str:
    if found.shrinkage**2 > BIASED * error**2:
        change = f"{'shorter' if found.shrinkage > 0 else 'longer'} by {percent(abs(found.shrinkage))}"
        return f"Its error is a bias, which adds up: rounding makes its gradient {change} on average."
    if found.repeated > BIASED:
        size = percent(error * math.sqrt(found.repeated))
        return f"Its error is a bias, which adds up: an error of {size} is the same on all {found.steps} steps."
    if found.gradient_repeated < BIASED / 4:
        return (
            f"Its error points another way on each of {found.steps} steps, but so does its gradient, so a bias would "
            "not have shown."
        )
    return (
        f"Its error looks like noise, which averages out: it points another way on each of these {found.steps} steps."
    )


def _weights(tensors: list[HalfTensor]) -> Iterator[str]:
    groups: dict[str, list[HalfTensor]] = defaultdict(list)
    for tensor in tensors:
        groups[_pattern(tensor.name)].append(tensor)
    for pattern, (worst, *others) in list(groups.items())[:MOST_WEIGHTS]:
        name = f"{pattern} ({counted(len(others) + 1, 'tensor')}) lose up to" if others else f"{worst.name} loses"
        text = f"{name} {_share(worst.lost)} of the update in {worst.dtype}, at the peak rate of {worst.rate:.3g}"
        if worst.lost_at_end is not None:
            text += f", and {_share(worst.lost_at_end)} at {worst.end_rate:.3g}, towards the schedule's end"
        if worst.depends_on_size and max(worst.lost, worst.lost_at_end or 0.0) >= NEXT_TO_NONE:
            text += ". That depends on the model's size: a wider one begins with smaller weights, and loses less"
        yield text
    if rest := [tensor for own in list(groups.values())[MOST_WEIGHTS:] for tensor in own]:
        if stuck := sum(each.lost > 0.5 for each in rest):
            yield f"of the {counted(len(rest), 'other weight')}, over half of the update is lost in {stuck}"
        else:
            yield f"no other weight loses more than {_share(max(each.lost for each in rest))}"


def _flushed(spans: list[tuple[str, Span]]) -> str:
    name, span = max(spans, key=lambda each: each[1].flushed)
    return (
        f"Up to {percent(span.flushed)} are flushed to zero, in {name}."
        if span.flushed >= 1e-4
        else "Next to none are flushed to zero."
    )


def _share(share: float) -> str:
    return f"{share:.0%}"


def _power(scale: float) -> str:
    exponent = math.log2(scale)
    return f"{scale:g}" if exponent % 1 else f"2^{exponent:.0f}"


def _pattern(name: str) -> str:
    return re.sub(r"\.\d+\.(?=.*\.)", ".*.", name)


def _patterns(names: Iterable[str]) -> list[str]:
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"\.\d+(?=\.|$)", ".*", name)].append(name)
    return [pattern if len(own) > 1 else own[0] for pattern, own in groups.items()]
