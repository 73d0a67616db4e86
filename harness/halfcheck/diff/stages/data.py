"""The stage of the rows of data."""

from halfcheck.diff import rows
from halfcheck.diff.pair import StepPair
from halfcheck.diff.runs import RunStep
from halfcheck.diff.stages import draws
from halfcheck.diff.stages.parting import Obstacle, Parting
from halfcheck.report.faults import counted


def same_rows(pair: StepPair) -> Parting | Obstacle | None:
    are_same = rows.are_same(pair.one.step, pair.two.step)
    pair.growth.has_same_rows |= bool(are_same)
    if are_same is not False or not _matters(pair) or draws.have_changed_the_rows(pair):
        return None
    if found := _repeated_rows(pair) or _other_count(pair):
        return found
    cause, words = _seen_on_another_step(pair) or ("other_data", _in_common(pair))
    if pair.resumed:
        return Parting(
            "data", "lost_place_in_data", f"{words}. The checkpoint loses the place in the data, or its order"
        )
    if cause == "other_data" and (obstacle := draws.unseeded(pair, "read different rows")):
        return obstacle
    if place := draws.place_of_made_up_rows(pair):
        words += f". The random numbers that are drawn at {place} differ too"
    return Parting("data", cause, words)


def same_targets(pair: StepPair) -> Parting | None:
    one, two = pair.one.step.targets, pair.two.step.targets
    if one == two or not (one[0] and two[0] and pair.gradient_differs) or pair.gradient_factor:
        return None
    if not rows.are_same(pair.one.step, pair.two.step) or draws.differing_noise(pair):
        return None
    if one[0] != two[0]:
        words = f"{one[0]:,} targets count in {pair.one.label}, and {two[0]:,} in {pair.two.label}"
        return Parting("data", "other_targets", f"the rows are the same, but {words}. One may count padding or prompts")
    if not pair.is_dealt_alike and one[0] == _count(pair.one):
        return None  # a contrastive loss has the rows' own numbers as its targets
    return Parting("data", "other_targets", "the rows are the same, but their targets are not")


def _matters(pair: StepPair) -> bool:
    """Runs may lay the same data out in ways that no match undoes, so the gradient has the last word while it can."""
    if pair.can_tell:
        return not pair.gradient_factor and (pair.gradient_differs or pair.loss_differs(is_strict=True))
    return pair.growth.has_same_rows or (not pair.growth.has_drifted and pair.loss_differs(is_strict=False))


def _count(side: RunStep) -> int:
    return side.step.rows.count if side.step.rows else 0


def _repeated_rows(pair: StepPair) -> Parting | None:
    for side in pair.sides:
        distinct, others = rows.distinct(side.step), rows.distinct(pair.other(side).step)
        if distinct and others and distinct < others and distinct * side.step.ranks == _count(side) > distinct:
            return Parting(
                "data",
                "same_rows_on_all_ranks",
                f"all {side.step.ranks} ranks of {side.label} read the same {distinct:,} rows, while "
                f"{pair.other(side).label} reads {others:,} different ones. Deal the data out, as "
                "DistributedSampler does",
            )
    return None


def _other_count(pair: StepPair) -> Parting | None:
    if _count(pair.one) == _count(pair.two):
        return None
    words = " and ".join(f"{_count(side):,} rows in {side.label} ({dealing(side)})" for side in pair.sides)
    if pair.resumed and pair.is_dealt_alike:
        return Parting(
            "data", "lost_place_in_data", f"the step has {words}. The checkpoint loses the place in the data"
        )
    return Parting("data", "other_batch_size", f"the step has {words}")


def dealing(side: RunStep) -> str:
    """Return words such as "2 ranks, 4 micro-batches"."""
    ranks, passes = side.step.ranks, side.micro_batches
    return f"{counted(ranks, 'rank')}, {passes} micro-batch{'es' if passes > 1 else ''}"


def _seen_on_another_step(pair: StepPair) -> tuple[str, str] | None:
    for side in sorted(reversed(pair.sides), key=lambda each: each != pair.resumed):
        other = pair.other(side)
        for step in other.run.steps:
            if rows.are_same(side.step, step):
                apart = step.number - other.step.number
                when = f"{counted(abs(apart), 'step')} {'later' if apart > 0 else 'earlier'}"
                return "other_order", f"{side.label} reads the rows that {other.label} reads {when}"
    return None


def _in_common(pair: StepPair) -> str:
    common, count = rows.in_common(pair.one.step, pair.two.step), _count(pair.one)
    if common and common < count:
        return f"the runs have only {common:,} of their {count:,} rows in common"
    return f"the {count:,} rows of data differ: they are other ones, or are shuffled or prepared in another way"
