"""The stage of the learning rate."""

import math

from halfcheck.diff.pair import StepPair
from halfcheck.diff.runs import RunStep
from halfcheck.diff.stages.parting import Parting
from halfcheck.words import some

SAME_RATE = 1e-5  # a rate may be kept in fp32, or be a product of many factors
FASTEST_PACE = 8


def same_rates(pair: StepPair) -> Parting | None:
    if not pair.both_taken:
        return None
    rates = {name: [_rate(side, name) for side in pair.sides] for name in pair.sizes}
    names = [name for name, (one, two) in rates.items() if not _are_same(one, two)]
    if not names:
        return None
    one, two = (rate or 0.0 for rate in rates[names[0]])
    whose = "" if len(names) == len(rates) else f" of {some(names)}"
    words = f"the learning rate{whose} is {one:.6g} in {pair.one.label} and {two:.6g} in {pair.two.label}"
    causes = (explain(pair, names[0]) for explain in (_after_a_resume, _other_pace, _shifted, _multiple))
    cause, why = next(filter(None, causes))
    return Parting("learning rate", cause, words + why, tuple(names), abs(one - two) / max(abs(one), abs(two)))


def _rate(side: RunStep, name: str) -> float | None:
    return side.step.groups[side.weights[name].group].rate


def _are_same(one: float | None, two: float | None) -> bool:
    return one is None or two is None or math.isclose(one, two, rel_tol=SAME_RATE)


def _steps_of(side: RunStep, name: str) -> list[RunStep]:
    """Return all steps of a run that updated this weight."""
    steps = (RunStep(side.run, index) for index in range(len(side.run.steps)))
    return [each for each in steps if name in each.weights and each.step.outcome == "taken"]


def _course(side: RunStep, name: str) -> list[float]:
    return [_rate(each, name) or 0.0 for each in _steps_of(side, name)]


def _after_a_resume(pair: StepPair, _: str) -> tuple[str, str] | None:
    if not pair.resumed:
        return None
    own, other = pair.resumed.step.scheduler_position, pair.other(pair.resumed).step.scheduler_position
    if own is not None and own == other:
        return "other_schedule", ". The place in the schedule is kept, so its length or its settings differ"
    where = "" if own is None or other is None else f": its scheduler is at {own}, and not at {other}"
    return "lost_schedule", f". The checkpoint of {pair.resumed.label} loses the place in the schedule{where}"


def _other_pace(pair: StepPair, name: str) -> tuple[str, str] | None:
    paces = [_pace(side, name) for side in pair.sides]
    if paces[0] is not None and paces[1] is not None:
        if paces[0] == paces[1]:
            return None
        fast = pair.one if paces[0] > paces[1] else pair.two
        counts = " and ".join(f"{pace:.3g} in {side.label}" for side, pace in zip(pair.sides, paces, strict=True))
        words = f". The schedule runs at another pace: for each optimizer step, the scheduler's steps are {counts}"
        return "other_pace", words + _count_behind(fast, max(paces[0], paces[1]))
    for fast in pair.sides:
        own, other = _course(fast, name), _course(pair.other(fast), name)
        for pace in range(2, FASTEST_PACE + 1):
            if _follows(own, other[::pace]) or _follows(own, other[pace - 1 :: pace]):
                return (
                    "other_pace",
                    f". The schedule runs {pace} times as fast in {fast.label}{_count_behind(fast, pace)}",
                )
    return None


def _pace(side: RunStep, name: str) -> float | None:
    positions = [each.step.scheduler_position for each in _steps_of(side, name)]
    if len(positions) < 2 or positions[0] is None or positions[-1] is None:
        return None
    return (positions[-1] - positions[0]) / (len(positions) - 1)


def _count_behind(side: RunStep, pace: float) -> str:
    counts = {"micro-batches": side.micro_batches, "ranks": side.step.ranks}
    names = [name for name, count in counts.items() if count == pace > 1]
    return f". That is the number of {' and of '.join(names)} in {side.label}" if names else ""


def _follows(rates: list[float], others: list[float]) -> bool:
    """Tell whether two courses agree as far as both go, and move."""
    shared = list(zip(rates, others, strict=False))
    return len({rate for rate, _ in shared}) > 1 and all(_are_same(one, two) for one, two in shared)


def _shifted(pair: StepPair, name: str) -> tuple[str, str] | None:
    for ahead in pair.sides:
        if _follows(_course(ahead, name), _course(pair.other(ahead), name)[1:]):
            return "shifted_schedule", f". The schedule is one step ahead in {ahead.label}"
    return None


def _multiple(pair: StepPair, name: str) -> tuple[str, str]:
    ones, twos = (_course(side, name) for side in pair.sides)
    factor = next((two / one for one, two in zip(ones, twos, strict=False) if one and two), None)
    if not factor or not all(_are_same(factor * one, two) for one, two in zip(ones, twos, strict=False)):
        return "other_schedule", ". The schedules differ, as they do if their lengths or warm-ups do"
    larger = pair.two if factor > 1 else pair.one
    times = max(factor, 1 / factor)
    return "other_rate", f". It is {times:.4g} times as large on every step{_count_behind(larger, round(times, 4))}"
