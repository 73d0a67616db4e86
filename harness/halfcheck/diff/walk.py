"""Takes two runs through the stages, step by step, until they part ways or cannot be compared any more."""

from dataclasses import dataclass, field

from halfcheck.diff import alignment, matching, stages
from halfcheck.diff.allowance import Growth
from halfcheck.diff.pair import StepPair
from halfcheck.diff.runs import ReportedRun, RunStep
from halfcheck.diff.stages.parting import Obstacle, Parting
from halfcheck.record.parallel import BY_RANK
from halfcheck.report.faults import percent
from halfcheck.report.fingerprint import BY_HAND

FEWEST_SHARED = 0.5  # of the elements of the smaller model


@dataclass
class Walk:
    """How the comparison of two runs has gone. The weights of both have the names that they have in the first."""

    one: ReportedRun
    two: ReportedRun
    pairs: list[StepPair] = field(default_factory=list)
    """All steps that the runs share, also those after they parted."""
    agreed: list[StepPair] = field(default_factory=list)
    """The first of those, up to the one at which they parted."""
    partings: list[Parting] = field(default_factory=list)
    """The first difference, and any other in the same step that does not follow from it."""
    obstacle: Obstacle | None = None

    @property
    def told(self) -> list[StepPair]:
        """The steps that agreed, and in which a wrong gradient would have shown."""
        return [pair for pair in self.agreed if pair.can_tell]

    @property
    def parted_at(self) -> StepPair | None:
        return self.pairs[len(self.agreed)] if len(self.agreed) < len(self.pairs) else None


def compare(one: ReportedRun, two: ReportedRun) -> Walk:
    names = matching.match(one.fingerprint.shapes, two.fingerprint.shapes)
    walk = Walk(one, matching.renamed(two, names))
    walk.obstacle = _without_steps(one) or _without_steps(two) or _unrelated(walk.one, walk.two)
    if walk.obstacle:
        return walk
    walk.pairs = _pairs(walk.one, walk.two)
    for pair in walk.pairs:
        found = next(filter(None, (check(pair) for check in stages.TABLE)), None)
        if found:
            _end(walk, pair, found)
            break
        pair.conclude()
        walk.agreed.append(pair)
    if not (walk.partings or walk.obstacle or walk.told):
        walk.obstacle = _nothing_told(walk)
    return walk


def _pairs(one: ReportedRun, two: ReportedRun) -> list[StepPair]:
    first, second = alignment.first_steps(one, two)
    numbers = (one.steps[first].number, two.steps[second].number)
    growth, pairs = Growth(), []
    for offset in range(min(len(one.steps) - first, len(two.steps) - second)):
        sides = (RunStep(one, first + offset), RunStep(two, second + offset))
        pairs.append(StepPair(*sides, growth, resumed=None))
    # Without an optimizer, the watching begins only after the first step.
    is_by_hand = any(group.optimizer == BY_HAND for side in pairs[0].sides for group in side.step.groups)
    is_ahead = abs(numbers[0] - numbers[1]) > (1 if is_by_hand else 0)
    if is_ahead and (first or second or alignment.are_joined(pairs[0])):
        for pair in pairs:
            pair.resumed = pair.one if numbers[0] < numbers[1] else pair.two
    return pairs


def _end(walk: Walk, pair: StepPair, found: Parting | Obstacle) -> None:
    """An obstacle hides the gradient, but not a rate or a setting that differs in the same step."""
    is_same_training = not (isinstance(found, Obstacle) and found.cause == "out_of_reach")
    others = [check(pair) for check in stages.INDEPENDENT] if is_same_training else []
    walk.partings = list(dict.fromkeys(each for each in (found, *others) if isinstance(each, Parting)))
    walk.obstacle = found if isinstance(found, Obstacle) else None


def _without_steps(run: ReportedRun) -> Obstacle | None:
    if run.steps:
        return None
    reason = run.report["cases"][0]["reason"] or "on several machines, each of them needs --report"
    return Obstacle("no_steps", f"the fingerprint of {run.label} has no step ({reason.partition(chr(10))[0]})")


def _unrelated(one: ReportedRun, two: ReportedRun) -> Obstacle | None:
    sizes = [{name: run.fingerprint.size_of(name) for name in run.fingerprint.shapes} for run in (one, two)]
    shared = sum(size for name, size in sizes[0].items() if name in sizes[1])
    totals = [sum(each.values()) for each in sizes]
    if shared > FEWEST_SHARED * min(totals):
        return None
    for run in (run for run in (one, two) if any(BY_RANK in name for name in run.fingerprint.shapes)):
        return Obstacle(
            "undeclared_layout",
            f"{run.label} splits its weights by hand, so where each rank's part lies in the whole is not known. Only "
            "DTensors declare that. Compare it with a run that is split in the same way",
        )
    return Obstacle(
        "other_models",
        f"the runs train different models: {one.label} has {totals[0]:,} parameters and {two.label} {totals[1]:,}, of "
        f"which {shared:,} match by name and shape. Compare two runs of one model",
    )


def _nothing_told(walk: Walk) -> Obstacle:
    taken = [pair for pair in walk.agreed if pair.both_taken]
    if not taken:
        return Obstacle(
            "overflow", "every step that the runs share was skipped; raise --steps, or lower the loss scale"
        )
    best = min(pair.sensitivity for pair in taken)
    reason = f"rounding could hide an error of {percent(best)}" if best < 100 else "there is no gradient"
    return Obstacle("too_coarse", f"{reason} in every step; compare two runs in a finer precision")
