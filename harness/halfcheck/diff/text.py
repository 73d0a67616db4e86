"""Puts the comparison of two runs into words, for the terminal and for the page."""

from collections.abc import Iterator

from halfcheck.diff import gaps, settings
from halfcheck.diff.pair import StepPair
from halfcheck.diff.stages.parting import Parting
from halfcheck.diff.walk import Walk
from halfcheck.report.faults import counted, percent
from halfcheck.report.terminal import wrap

SMALLEST_SHOWN = 1e-5


def lines(walk: Walk, width: int) -> Iterator[str]:
    for run in (walk.one, walk.two):
        yield from wrap(run.report["cases"][0]["command"], width, f"{run.label}: ")
    if changed := settings.differences(walk):
        yield from ("", f"Versions and settings that differ ({walk.one.label} | {walk.two.label}):")
    for key, (one, two) in changed.items():
        yield from wrap(f"{one} | {two}", width, f"  {key:{max(map(len, changed))}}  ")
    if remarks := list(notes(walk)):
        yield ""
    for remark in remarks:
        yield from wrap(remark, width, "- ")
    for index, parting in enumerate(walk.partings):
        yield from ("", *wrap(finding(walk, parting), width, "ALSO " if index else "DIFFERENCE "))
    yield from ("", *wrap(verdict(walk), width))


def finding(walk: Walk, parting: Parting) -> str:
    assert walk.parted_at
    return f"{parting.stage}: {step_name(walk.parted_at)}: {parting.message} [{parting.cause}]"


def verdict(walk: Walk) -> str:
    if walk.partings and walk.parted_at:
        before = f" Until then they agree {_closeness(walk)}." if walk.told else ""
        return (
            f'The runs differ: first on {step_name(walk.parted_at)}, at the stage "{walk.partings[0].stage}".{before}'
        )
    if not walk.told:
        assert walk.obstacle
        return f"The runs cannot be compared: {walk.obstacle.message} [{walk.obstacle.cause}]"
    first, last = walk.told[0], max(walk.told, key=lambda pair: pair.sensitivity)
    steps = counted(len(set(map(step_number, walk.told))), "step")
    words = (
        f"The runs agree {_closeness(walk)} over {steps}. On {step_name(first)}, it would have shown if one gradient "
        f"were {percent(first.sensitivity)} larger than the other, or if a typical tensor of it were "
        f"{percent(first.typical_sensitivity)} off."
    )
    if last.sensitivity > 2 * first.sensitivity and step_number(last) != step_number(first):
        words += f" By {step_name(last)}, the first figure has grown to {percent(last.sensitivity)}."
    if any(side.step.computed_in != "fp32" for side in first.sides) and not is_bit_for_bit(walk):
        words += " Two runs in fp32 show far smaller differences."
    return words


def notes(walk: Walk) -> Iterator[str]:
    for run in (walk.one, walk.two):
        if findings := run.report["cases"][0]["findings"]:
            yield f"{run.label} has a fault of its own: {findings[0]['text'].splitlines()[0]}"
    for run, other in ((walk.one, walk.two), (walk.two, walk.one)):
        others = [each["signature"] for each in other.report["cases"][0].get("warnings", ())]
        for warning in run.report["cases"][0].get("warnings", ()) if walk.partings else ():
            if warning["signature"] not in others:
                yield f"Only {run.label} has this warning: {warning['text']}"
    if not (walk.one.fingerprint.has_dropout or walk.two.fingerprint.has_dropout):
        yield "Dropout was switched off in both runs, so its rates were not compared."
    if walk.partings and walk.parted_at and walk.parted_at.ends_alike:
        yield f"The difference has not reached the weights yet, which are the same after {step_name(walk.parted_at)}."
    if walk.pairs and (resumed := walk.pairs[0].resumed):
        whole = walk.pairs[0].other(resumed)
        reached = whole.step.number - 1
        yield f"{resumed.label} begins where {whole.label} is after step {reached}, and is compared from there."
    if offset := next((pair for pair in walk.told if pair.loss_differs(is_strict=True)), None):
        yield f"The losses differ on {step_name(offset)}, but in a way that does not reach the gradient."
    if blind := [pair for pair in walk.agreed if pair.both_taken and not pair.can_tell and walk.told]:
        yield (
            f"On {counted(len(blind), 'step')}, first on {step_name(blind[0])}, rounding had grown so far that it "
            "could hide any difference in the gradient. Only rows, learning rates and settings were compared there."
        )
    if walk.obstacle and walk.parted_at and (walk.told or walk.partings):
        yield f"Not compared from {step_name(walk.parted_at)} on: {walk.obstacle.message}."


def step_name(pair: StepPair) -> str:
    """Name a step by its number in the run that has come further."""
    steps = pair.one.run.steps
    has_several_optimizers = len({step.number for step in steps}) < len(steps)
    return f"step {step_number(pair)}" + (f" (at {pair.one.step.place})" if has_several_optimizers else "")


def step_number(pair: StepPair) -> int:
    return max(side.step.number for side in pair.sides)


def is_bit_for_bit(walk: Walk) -> bool:
    return bool(walk.agreed) and all(pair.has_same_bits for pair in walk.agreed)


def _closeness(walk: Walk) -> str:
    if is_bit_for_bit(walk):
        return "bit for bit"
    apart = max(gaps.total_share(pair.gradient_gaps) for pair in walk.told)
    distance = f"up to {percent(apart)}" if apart >= SMALLEST_SHOWN else f"less than {percent(SMALLEST_SHOWN)}"
    return f"within rounding (the gradients are {distance} apart)"
