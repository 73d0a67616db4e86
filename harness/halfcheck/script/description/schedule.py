"""Says where a script's learning rate peaks and where it ends, in optimizer steps."""

import math

from halfcheck.record.loop import RateCourse
from halfcheck.record.step import StepRecord
from halfcheck.script.evidence import loop_of


def describe(records: list[StepRecord]) -> str | None:
    """Return the words for one optimizer's steps. A scheduler's course counts only if it predicted their rates."""
    taken = [record for record in records if record.is_natural]
    rates = [max(filter(None, record.schedule.rates), default=0.0) for record in taken]
    if len(taken) < 2 or None in taken[0].schedule.rates:
        return None
    course, start = loop_of(records[0]).rate_course, loop_of(records[0]).scheduler_position
    positions = [position for record in taken if (position := loop_of(record).scheduler_position) is not None]
    if course and start is not None and len(positions) == len(taken) and _predicts(course, start, positions, taken):
        in_a_row = (index for index in range(1, len(taken)) if taken[index].number == taken[index - 1].number + 1)
        strides = {positions[index] - positions[index - 1] for index in in_a_row}
        if len(strides) == 1 and (stride := strides.pop()) > 0:
            return _course(course, positions[0] - stride * (taken[0].number - 1), stride)
        return f"the scheduler does not move on each step. Counted in its own steps, {_course(course, 0, 1)}"
    if len(set(rates)) == 1:
        return None
    seen = f"from {rates[0]:.3g} on step {taken[0].number} to {rates[-1]:.3g} on step {taken[-1].number}"
    return f"the rate goes {seen}; its later course is not known"


def _predicts(course: RateCourse, start: int, positions: list[int], records: list[StepRecord]) -> bool:
    for position, record in zip(positions, records, strict=True):
        if not 0 <= position - start < len(course.first_rates):
            return False
        predicted = course.first_rates[position - start]
        if not any(math.isclose(predicted, rate or 0.0, rel_tol=1e-6) for rate in record.schedule.rates):
            return False
    return True


def _course(course: RateCourse, origin: int, stride: int) -> str:
    """`origin` is the scheduler's position on step 1, and `stride` the number of positions in a step."""

    def step(position: int) -> str:
        return f"step {max(0, math.ceil((position - origin) / stride)) + 1:,}"

    (peak_at, peak), (end_at, end) = course.peak, course.end
    if max(peak_at, end_at) == course.horizon - 1:
        text = f"the rate peaks at {peak:.3g} on {step(peak_at)}, and" if peak_at < end_at else "the rate"
        text += f" is at {end:.3g} and still moving on {step(end_at)}"
    elif end < peak:
        text = f"the rate peaks at {peak:.3g} on {step(peak_at)}, and "
        text += (
            f"falls to {end:.3g} on {step(end_at)}, where it turns"
            if course.rises_again
            else f"ends at {end:.3g} on {step(end_at)}"
        )
    else:
        text = f"the rate is {peak:.3g} from {step(peak_at)} on"
    return text + (f"; the scheduler moves {stride} times in each step" if stride > 1 else "")
