"""Measures the dearest places of one step, and what would remain without each."""

import math
from collections import defaultdict

from halfcheck.judge.cost.distances import Distance, Yardstick
from halfcheck.judge.cost.places import PlaceCosts
from halfcheck.judge.evidence import Evidence
from halfcheck.record.rounding import name_of_place
from halfcheck.report.profile import Figures, GradientProfile, PlaceCost, Ranges
from halfcheck.spec.precision import name_of
from halfcheck.tape.sites import Place
from halfcheck.tensors.values import norm

MOST_PLACES = 3
NEGLIGIBLE = 0.02  # as a share of the squared distance


def describe(
    evidence: Evidence, costs: PlaceCosts, yardstick: Yardstick, distance: Distance, ranges: Ranges
) -> GradientProfile:
    first = evidence.records[0]
    found, rest = _dearest(costs, yardstick)
    alone = {place: costs.alone(yardstick, [place]) for place in (*found, *costs.sums)}
    total = rest.typical**2 + sum(each.typical**2 for each in alone.values())
    listed = [place for place in alone if place in found or alone[place].typical ** 2 > NEGLIGIBLE * total]
    without = {place: costs.without(yardstick, [place]) for place in listed}
    whole = costs.without(yardstick)

    def merit(place: Place) -> float:
        """A line that only passes on what an earlier one has spoilt costs as much alone, but mends less."""
        own = alone[place].typical ** 2
        return own + min(own, max(whole.typical**2 - without[place].typical ** 2, 0.0))

    places = [
        _place_cost(costs, place, alone[place], without[place], alone[place].typical ** 2 / (total or 1.0))
        for place in sorted(listed, key=merit, reverse=True)
    ]
    return GradientProfile(
        optimizer=f"{first.optimizer.kind} from {first.optimizer.created_at}" if first.optimizer.kind else "",
        step=first.number,
        dtype=name_of(costs.dtype),
        is_predicted=costs.plan.half is not None,
        keeps_choices=costs.survey.has_choices,
        has_free_kinks=costs.survey.has_free_kinks,
        distance=_figures(distance),
        replayed=_figures(whole),
        places=places,
        other_places=max(0, len(costs.survey.places) - len(found)),
        other_share=rest.typical**2 / (total or 1.0),
        layers=_by_layer(yardstick, distance),
        ranges=ranges,
    )


def _dearest(costs: PlaceCosts, yardstick: Yardstick) -> tuple[list[Place], Distance]:
    """Return the dearest places of the passes, and what the others cost together."""
    found: list[Place] = []
    rest = total = costs.rest(yardstick, found)
    while len(found) < MOST_PLACES and (not found or rest.typical**2 > NEGLIGIBLE**2 * total.typical**2):
        place = costs.dearest(yardstick, found, rest.typical)
        if place is None:
            break
        found.append(place)
        rest = costs.rest(yardstick, found)
    return found, rest


def _place_cost(costs: PlaceCosts, place: Place, alone: Distance, without: Distance, share: float) -> PlaceCost:
    details = costs.details(place)
    return PlaceCost(
        place=name_of_place(place),
        line=place.line,
        source=details.source,
        context=details.context,
        modules=list(details.modules),
        dtypes=sorted(details.dtypes),
        is_weightless=details.is_weightless,
        share=share,
        alone=_figures(alone),
        without=_figures(without),
    )


def _figures(distance: Distance) -> Figures:
    return Figures(whole=distance.whole, worst=distance.worst, worst_tensor=distance.worst_tensor)


def _by_layer(yardstick: Yardstick, distance: Distance) -> dict[str, float]:
    names = defaultdict(list)
    for name in distance.errors:
        names[name.rpartition(".")[0] or name].append(name)
    found = {}
    for layer, own in names.items():
        norms = [norm(yardstick.exact[name]) for name in own]
        errors = [distance.errors[name] * size for name, size in zip(own, norms, strict=True)]
        found[layer] = math.hypot(*errors) / math.hypot(*norms)
    return found
