"""Finds the steps from which two runs are compared: their first, or where one was resumed from the other's weights."""

from halfcheck.diff import gaps
from halfcheck.diff.allowance import Growth
from halfcheck.diff.pair import StepPair
from halfcheck.diff.rows import are_same
from halfcheck.diff.runs import ReportedRun, RunStep


def first_steps(one: ReportedRun, two: ReportedRun) -> tuple[int, int]:
    """Return an index for each run. At least one of them is 0, since a run can only be joined where it begins."""
    indices = [(index, 0) for index in range(len(one.steps))] + [(0, index) for index in range(1, len(two.steps))]
    pairs = [StepPair(RunStep(one, first), RunStep(two, second), Growth(), None) for first, second in indices]
    if near := [pair for pair in pairs if are_joined(pair)]:
        fewest = min(len(gaps.beyond(pair.weight_gaps)) for pair in near)
        near = [pair for pair in near if len(gaps.beyond(pair.weight_gaps)) == fewest]
        # Steps that moved the weights by less than rounding are told apart by what else the runs had reached.
        least = min(map(_distance, near))
        best = min((pair for pair in near if _distance(pair) <= 2 * least), key=_other_mismatches)
    else:
        best = next((pair for pair in pairs if has_same_count(pair) and _have_state(pair)), pairs[0])
    return best.one.index, best.two.index


def count_of(side: RunStep) -> int | None:
    """Return the number of steps that a run's optimizer has counted by the end of this one."""
    return max((weight.count for weight in side.weights.values() if weight.count is not None), default=None)


def has_same_count(pair: StepPair) -> bool:
    return count_of(pair.one) is not None and count_of(pair.one) == count_of(pair.two)


def _have_state(pair: StepPair) -> bool:
    return all(any(weight.had_state for weight in side.weights.values()) for side in pair.sides)


def are_joined(pair: StepPair) -> bool:
    """Tell whether most of the weights are the same before these two steps."""
    agreeing = sum(pair.sizes[gap.name] for gap in pair.weight_gaps if not gap.is_beyond)
    return agreeing > sum(pair.sizes.values()) / 2


def _distance(pair: StepPair) -> float:
    return gaps.total_share(gap for gap in pair.weight_gaps if not gap.is_beyond)


def _other_mismatches(pair: StepPair) -> tuple[bool, bool, int]:
    counts = {count_of(side) for side in pair.sides} - {None}
    return len(counts) > 1, are_same(pair.one.step, pair.two.step) is False, pair.one.index + pair.two.index
