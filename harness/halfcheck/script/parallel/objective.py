"""Finds how a script has weighed the losses of its ranks.

Ranks that compute the same loss have one loss between them. Distinct losses may be averaged, or summed along some axes:
that is the script's choice, and it is stated. Any other factor on the whole gradient is a fault.
"""

import math
import statistics
from collections import Counter
from collections.abc import Mapping

import torch

from halfcheck.judge import objective
from halfcheck.judge.gradient.likeness import ROUGHLY, are_close, is_ratio_of, ratio
from halfcheck.record.parallel import Group, Mesh
from halfcheck.record.step import StepRecord
from halfcheck.script.parallel.edits import PLAIN
from halfcheck.script.parallel.plan import ReplayPlan

Gradients = Mapping[str, torch.Tensor]


def distinct_losses(plan: ReplayPlan, replicas: list[Group]) -> list[list[int]]:
    """Return, for each replica, the first rank that has each of its losses."""
    found = []
    for replica in replicas:
        values = {rank: [node.backward.loss.value for node in plan.losses_of(rank).values()] for rank in replica}
        found.append(sorted({str(each): rank for rank, each in reversed(values.items()) if each}.values()))
    return found


def best_weight(record: StepRecord, mesh: Mesh, applied: Gradients, mean: Gradients) -> tuple[float, int]:
    """Return the right multiple of the `mean` over the losses that most weights have got, and how many have."""
    allowed = [_measured(applied, mean)] if mesh.has_free_factor else _allowed_weights(record, mesh)
    fitting = Counter(dict.fromkeys(allowed, 0))
    for name in applied.keys() & mean.keys():
        fitting.update(
            each for each in allowed if mean[name].any() and are_close(applied[name], each * mean[name], ROUGHLY)
        )
    best, count = fitting.most_common(1)[0]
    # Where weights disagree, the mean is the likelier intent. And a few with a fraction of their gradient lack a sum.
    is_mean = 4 * fitting[allowed[0]] >= count or (best < 1 and 2 * count < len(applied))
    return (allowed[0], fitting[allowed[0]]) if is_mean else (best, count)


def _measured(applied: Gradients, mean: Gradients) -> float:
    ratios = [ratio(applied[name], mean[name]) for name in applied.keys() & mean.keys()]
    return statistics.median([each for each in ratios if 0 < each < math.inf] or [1.0])


def _allowed_weights(record: StepRecord, mesh: Mesh) -> list[float]:
    """The first gives the mean. A weight leaves out the factor that the script puts on all gradients by hand."""
    count, by_hand = len(mesh.first_losses), objective.hand_weight(record)
    sums = [float(each) for each in range(1, count + 1) if not count % each]
    if not (record.loop and record.passes) or record.loop.has_engine:
        return [1.0]
    per_pass = [each * passes for each in [1, *mesh.counts] for passes in (1, len(record.passes))]
    if not is_ratio_of(by_hand, per_pass, PLAIN):  # clipping by hand, which hides any other factor
        return [*sums, *mesh.counts, *(1 / each for each in mesh.counts)]
    # A backward pass that is too large or too small by a number of ranks is right if the script makes up for that.
    own = [1.0, *(each for each in record.passes[-1].loss.own_factors if is_ratio_of(each, mesh.counts, PLAIN))]
    undoing = [_exactly(1 / (by_hand * each), mesh) for each in own]
    return list(dict.fromkeys([*filter(None, undoing[:1]), *sums, *filter(None, undoing)]))


def _exactly(factor: float, mesh: Mesh) -> float | None:
    ratios = [above / below for above in [1, *mesh.counts] for below in [1, *mesh.counts]]
    return next((each for each in ratios if math.isclose(each, factor, rel_tol=PLAIN)), None)
