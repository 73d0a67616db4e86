"""Puts the comparison of two runs into words, for the terminal and for the page."""

from collections.abc import Iterator

from halfcheck.diff import gaps, settings
from halfcheck.diff.pair import StepPair
from halfcheck.diff.stages.parting import Parting
from halfcheck.diff.walk import Walk
from halfcheck.report.faults import counted, percent
from halfcheck.report.terminal import wrap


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
        f"The runs agree {_closeness(walk)} over {steps}. On {step_name(first)}, a factor of "
        f"{percent(first.sensitivity)} on the gradient would have shown, and so would an error of "
        f"{percent(first.typical_sensitivity)} in a typical weight's."
    )
    if last.sensitivity > 2 * first.sensitivity and step_number(last) != step_number(first):
        words += f" On {step_name(last)} it would have taken a factor of {percent(last.sensitivity)}."
    return words


def notes(walk: Walk) -> Iterator[str]:
    for run in (walk.one, walk.two):
        if findings := run.report["cases"][0]["findings"]:
            yield f"{run.label} has a fault of its own: {findings[0]['text'].splitlines()[0]}"
    if walk.pairs and (resumed := walk.pairs[0].resumed):
        other = walk.pairs[0].other(resumed)
        reached = other.step.number - 1
        yield f"{resumed.label} begins where {other.label} is after step {reached}, and is compared from there."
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
    return f"step {step_number(pair)}"


def step_number(pair: StepPair) -> int:
    return max(side.step.number for side in pair.sides)


def is_bit_for_bit(walk: Walk) -> bool:
    return bool(walk.agreed) and all(pair.has_same_bits for pair in walk.agreed)


def _closeness(walk: Walk) -> str:
    if is_bit_for_bit(walk):
        return "bit for bit"
    apart = max(gaps.total_share(pair.gradient_gaps) for pair in walk.told)
    return f"within rounding, with gradients up to {percent(apart)} apart,".removesuffix("," if walk.partings else "")
