"""The part of a profile that `halfcheck run` makes by itself: one replay, and a search only if that is far off."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from halfcheck.judge.cost.distances import FULL_SIZE, Distance, Sketches, Yardstick
from halfcheck.judge.cost.places import PlaceCosts
from halfcheck.record.rounding import FP8
from halfcheck.spec.precision import roundoff
from halfcheck.tape.sites import Place

# A gradient is far off if its error is that of this many roundings in a row at their worst, and at least `NOTICEABLE`.
MANY_ROUNDINGS, NOTICEABLE = 8, 0.01
FAR_MORE = 4  # times the cost of all other places together
MOST_PLACES = 3  # over which one harmful computation may be spread
SHAKES = 4  # sets of slightly moved weights, at each of which a cost must show again
CONCENTRATED = 1 / (MOST_PLACES + 1)  # the share of the squared error that the dearest of those has at least


@dataclass(frozen=True)
class Assessment:
    """How far one step's gradient is from that of fp32, and any places that cost far more than the others."""

    distance: Distance
    dear: list[Place]
    rest: Distance | None = None
    """What all other places cost the tensors that are far off."""


def assess(costs: PlaceCosts, applied: Sketches, shapes: Mapping[str, torch.Size]) -> Assessment:
    yardstick = Yardstick.of(costs.exact, applied, shapes)
    distance = yardstick.measure(applied)
    far = max(MANY_ROUNDINGS * roundoff(costs.dtype), NOTICEABLE)
    names = [name for name, error in distance.errors.items() if error * min(shapes[name].numel() / FULL_SIZE, 1) >= far]
    if not names or FP8 in costs.survey.places:  # in fp8, ordinary rounding is that large
        return Assessment(distance, [])
    suspects = yardstick.only(names)
    rest = costs.rest(suspects, [])
    dear = [place for place in costs.sums if costs.alone(suspects, [place]).worst >= far / 2]

    while len(dear) < MOST_PLACES and not _stand_out(costs, suspects, dear):
        place = costs.dearest(suspects, dear, rest.typical, CONCENTRATED)
        if place is None or costs.alone(suspects, [place]).worst < far / 2:
            break
        dear.append(place)
        rest = costs.rest(suspects, dear)
    if dear and _stand_out(costs, suspects, dear) and not _is_chance(costs, suspects, dear, far):
        dear.sort(key=lambda place: -costs.alone(suspects, [place]).typical)
        return Assessment(distance, dear, rest)
    return Assessment(distance, [])


def _stand_out(costs: PlaceCosts, suspects: Yardstick, dear: list[Place]) -> bool:
    together = math.hypot(*(costs.alone(suspects, [place]).typical for place in dear))
    return together > FAR_MORE * costs.rest(suspects, dear).typical


def _is_chance(costs: PlaceCosts, suspects: Yardstick, dear: list[Place], far: float) -> bool:
    """Tell whether the cost goes away at slightly other weights, as that of an element which happens to be on a kink.

    Other rounding errors at the same weights would not tell, since most of them tip such an element too.
    """
    if not costs.survey.has_free_kinks:
        return False
    for seed in range(SHAKES):
        shaken = costs.under(replace(costs.plan, shake=far, seed=seed))
        yardstick = replace(suspects, exact=shaken.exact).only(suspects.exact)
        cost = math.hypot(*(shaken.alone(yardstick, [place]).worst for place in dear))
        if cost < far or not _stand_out(shaken, yardstick, dear):
            return True
    return False
