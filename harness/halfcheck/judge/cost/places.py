"""Finds the places whose rounding costs most, by halving the list of all places."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import torch

from halfcheck.judge.cost import sums
from halfcheck.judge.cost.distances import Distance, Sketches, Yardstick
from halfcheck.record.rounding import LayerMagnitudes, PlaceDetails, Plan, Survey
from halfcheck.spec.precision import DTYPES, coarsest, name_of
from halfcheck.tape.sites import Place

ACCUMULATION = Place("", 0, "the sum of the gradients over the backward passes")
REDUCTION = Place("", 0, "the sum of the gradients over the ranks")
# The error of one place varies with what else rounds, so what the first half leaves is only a guess at the second's.
# Between these shares of the first, the second is measured too. Above them, the first is dear enough to follow.
DOUBTFUL = (0.03, 0.35)


class CostUnknown(Exception):
    """A step cannot be replayed with other rounding. The message says why."""


class PlacedReference(Protocol):
    """The replays of one step on all ranks. Each method may raise `CostUnknown`."""

    def survey(self) -> Survey:
        """Return the places that round."""

    def run(self, plan: Plan) -> tuple[Sketches, sums.Samples]:
        """Return the step's gradient, added up in fp32, and a sample of each pass's."""

    def magnitudes(self) -> dict[str, LayerMagnitudes]:
        """Return the magnitudes of each layer's values in half precision."""


@dataclass
class PlaceCosts:
    """Replays one step under plans that differ only in their places. Each plan is replayed once."""

    reference: PlacedReference
    plan: Plan
    survey: Survey
    reduced_in: torch.dtype | None
    _results: dict[Plan, Sketches] = field(default_factory=dict)

    @cached_property
    def _in_fp32(self) -> tuple[Sketches, sums.Samples]:
        return self.reference.run(self.plan)

    @property
    def exact(self) -> Sketches:
        return self._in_fp32[0]

    @cached_property
    def sums(self) -> dict[Place, tuple[PlaceDetails, dict[str, float]]]:
        """The sums of gradients that are made in half precision, each with the error that it gives every weight."""
        samples: sums.Samples = [
            [{name: x * self.plan.scale for name, x in each.items()} for each in passes] for passes in self._in_fp32[1]
        ]
        kinds = (
            (ACCUMULATION, self.survey.accumulates_in, sums.errors_of_accumulation),
            (REDUCTION, self.reduced_in, sums.errors_of_reduction),
        )
        found = {}
        for place, own, errors in kinds:
            if own:
                dtype = self.plan.half or own
                found[place] = PlaceDetails(dtypes={name_of(dtype)}), errors(samples, dtype)
        return found

    @property
    def dtype(self) -> torch.dtype:
        """The coarsest format in which the step rounds, if that is a half precision."""
        names = {name for details in self.survey.places.values() for name in details.dtypes}
        return self.plan.half or DTYPES[coarsest(names | {name_of(self.reduced_in or torch.float32)})]

    def under(self, plan: Plan) -> "PlaceCosts":
        """Return the costs of the same step under another plan."""
        return self if plan == self.plan else PlaceCosts(self.reference, plan, self.survey, self.reduced_in)

    def details(self, place: Place) -> PlaceDetails:
        details = self.sums[place][0] if place in self.sums else self.survey.places[place]
        return replace(details, dtypes={name_of(self.plan.half)}) if self.plan.half and place.file else details

    def gradient_without(self, places: Collection[Place] = ()) -> Sketches:
        """Return the gradient of the passes if these places computed in fp32."""
        return self._run(replace(self.plan, places=frozenset(places), alone=False))

    def without(self, yardstick: Yardstick, places: Collection[Place] = ()) -> Distance:
        distance = yardstick.measure(self.gradient_without([each for each in places if each not in self.sums]))
        for place in self.sums.keys() - set(places):
            distance = yardstick.together(distance, self.alone(yardstick, [place]))
        return distance

    def alone(self, yardstick: Yardstick, places: Collection[Place]) -> Distance:
        """Return the distance if only these places rounded. A sum of gradients has to be asked for by itself."""
        if len(places) == 1 and (place := next(iter(places))) in self.sums:
            return yardstick.of_errors(self.sums[place][1])
        return yardstick.measure(self._run(replace(self.plan, places=frozenset(places))) if places else self.exact)

    def rest(self, yardstick: Yardstick, found: Collection[Place]) -> Distance:
        """Return the distance if all places of the passes rounded but these."""
        return self.alone(yardstick, [place for place in self.survey.places if place not in found])

    def gradient_within(self, limit: float) -> Sketches:
        """Return the gradient if no operator rounded, but half values overflowed at this limit."""
        return self._run(replace(self.plan, alone=False, limit=limit))

    def dearest(self, yardstick: Yardstick, found: Collection[Place], total: float, least: float = 0.0) -> Place | None:
        """Follow the dearer half down to one place that is not among those `found`.

        `total` is the typical distance of all the others together. Independent errors add in squares, so one replay
        tells the cost of both halves. Give up once a half has less than the share `least` of the total's square.
        """
        group, squares, share = list(self.survey.places), total**2, 1.0
        while len(left := [place for place in group if place not in found]) > 1:
            first, second = group[: len(group) // 2], group[len(group) // 2 :]
            in_first = [place for place in first if place in left]
            if len(in_first) in (0, len(left)):
                group = first if in_first else second
                continue
            own = self.alone(yardstick, in_first).typical ** 2
            other = max(squares - own, 0.0)
            is_dear_enough = own >= DOUBTFUL[1] * squares
            if own > DOUBTFUL[0] * squares and not is_dear_enough:
                other = self.alone(yardstick, [place for place in second if place in left]).typical ** 2
            group, squares = (first, own) if is_dear_enough or own >= other else (second, other)
            share *= squares / (own + other or 1.0)
            if share < least:
                return None
        return left[0] if left else None

    def _run(self, plan: Plan) -> Sketches:
        if plan not in self._results:
            self._results[plan] = self.reference.run(plan)[0]
        return self._results[plan]
