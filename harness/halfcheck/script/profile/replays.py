"""Puts the questions about a step's rounding to all ranks, and joins their answers."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from halfcheck.errors import NoReference
from halfcheck.judge.cost.distances import Sketches
from halfcheck.judge.cost.places import CostUnknown
from halfcheck.judge.cost.sums import Samples
from halfcheck.record.rounding import LayerMagnitudes, PlaceDetails, Plan, Survey
from halfcheck.script.evidence import RankReplays
from halfcheck.script.messages import ReplayRequest
from halfcheck.tape.sites import Place


@dataclass(frozen=True)
class PlacedRankReplays:
    """A `PlacedReference` for the step that `replays` replays."""

    replays: RankReplays

    def survey(self) -> Survey:
        surveys: list[Survey] = self._ask([("survey",)] * len(self.replays.loss_weights))
        places: dict[Place, PlaceDetails] = {}
        for survey in surveys:
            places |= {place: details for place, details in survey.places.items() if place not in places}
        return Survey(
            places=places,
            has_pins=any(each.has_pins for each in surveys),
            has_free_kinks=any(each.has_free_kinks for each in surveys),
            has_choices=any(each.has_choices for each in surveys),
            accumulates_in=next(filter(None, (survey.accumulates_in for survey in surveys)), None),
        )

    def run(self, plan: Plan) -> tuple[Sketches, Samples]:
        answers = self._ask([("run", weights, plan) for weights in self.replays.loss_weights])
        totals: dict[str, torch.Tensor] = {}
        for gradients, _ in answers:
            for name, gradient in gradients.items():
                share = gradient * (self.replays.calibration.get(name, 1.0) / len(answers))
                totals[name] = totals.get(name, 0) + share
        return totals, [samples for _, samples in answers]

    def magnitudes(self) -> dict[str, LayerMagnitudes]:
        layers: dict[str, LayerMagnitudes] = defaultdict(LayerMagnitudes)
        for answer in self._ask([("magnitudes", weights) for weights in self.replays.loss_weights]):
            for name, own in answer.items():
                layers[name].activations.merge(own.activations)
                layers[name].gradients.merge(own.gradients)
        return dict(layers)

    def _ask(self, arguments: list[tuple[object, ...]]) -> list[Any]:
        answers = self.replays.ask([ReplayRequest("about_rounding", each) for each in arguments])
        if failure := next((answer for answer in answers if isinstance(answer, NoReference)), None):
            raise CostUnknown(str(failure))
        return answers
