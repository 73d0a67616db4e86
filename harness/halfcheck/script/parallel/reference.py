"""A `Reference` for which all ranks of a script replay their passes together."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from halfcheck.replay.interface import Peaks, Result
from halfcheck.replay.noise import Noise
from halfcheck.replay.totals import Totals
from halfcheck.script.evidence import AskRanks
from halfcheck.script.messages import JointReplay, ReplayRequest
from halfcheck.script.parallel.plan import ReplayPlan
from halfcheck.script.probe.shaking import Shake
from halfcheck.spec.expectations import LossWeights


@dataclass(frozen=True, kw_only=True)
class JointReference:
    """Its objective is the mean, over the ranks that have any, of their weighted losses."""

    ask: AskRanks
    plan: ReplayPlan
    loss_weights: LossWeights
    precision: torch.dtype
    copies: float
    """The number of ranks that compute each loss."""
    is_shaped: bool = True
    names: list[dict[str, str]] = field(default_factory=list)
    calibration: dict[str, float] = field(default_factory=dict)
    shake: Shake | None = None
    _exact: dict[str, list[Result]] = field(default_factory=dict)  # by request; all variants of a step share it

    def run(self, noise: Noise | None = None, scale: float = 1.0, kept: range | None = None) -> Result:
        results, unit = self._replay(noise, scale, kept)
        totals = Totals(noise, self.precision)
        for names, result in zip(self.names, results, strict=True):
            for own_name, gradient in result.gradients.items():
                name = names.get(own_name, own_name)
                totals.add(name, gradient * self.calibration.get(name, 1.0))
        loss, is_kinked = unit * sum(each.loss for each in results), any(each.kinked for each in results)
        return replace(results[0], gradients=totals.over(1 / unit), loss=loss, kinked=is_kinked)

    def shares(self) -> list[Mapping[str, torch.Tensor]]:
        """Return each rank's share in the true gradients, under its own names."""
        results, unit = self._replay(None, 1.0, None)
        return [{name: gradient * unit for name, gradient in each.gradients.items()} for each in results]

    def reweighted(self, loss_weights: LossWeights) -> Self:
        return replace(self, loss_weights=loss_weights)

    def with_added_terms(self, factor: float) -> None:
        return None

    def peaks(self) -> Peaks:
        """Each rank starts from all of its loss, as it really does. That can only make the peaks too high."""
        ranks = range(len(self.plan.graphs))
        factors = [
            {at: 1 / node.backward.loss.factor for at, node in self.plan.losses_of(rank).items()} for rank in ranks
        ]
        peaks: list[Peaks] = self._ask("peaks", factors, None)
        return Peaks(max(each.forward for each in peaks), sum(each.backward for each in peaks))

    def unfaithful(self) -> list[str]:
        answers = self.ask([ReplayRequest("together", ("unfaithful",))] * len(self.plan.graphs))
        return [place for places in answers for place in places]

    def _replay(self, noise: Noise | None, scale: float, kept: range | None) -> tuple[list[Result], float]:
        """Return the ranks' results, and what to multiply them by. Their gradients have the size of the real ones."""
        losses = [self.plan.losses_of(rank) for rank in range(len(self.plan.graphs))]
        holders = sum(map(bool, losses))
        factors: list[dict[int, float]] = [{} for _ in losses]
        for rank, own in enumerate(losses):
            for index, (at, node) in enumerate(own.items()):
                weight = self.loss_weights[rank][index] if kept is None or index in kept else 0.0
                factors[rank][at] = weight / (node.backward.loss.factor * holders)
        unit = self.copies * (max((abs(each) for own in factors for each in own.values()), default=0.0) or 1.0)
        if noise:
            unit *= max(node.backward.loss.scale for own in losses for node in own.values()) / scale
        factors = [{at: factor / unit for at, factor in own.items()} for own in factors]
        if noise or self.shake:
            return self._ask("run", factors, noise), unit
        key = str([self.is_shaped, [f"{factor:.12g}" for own in factors for factor in own.values()]])
        if key not in self._exact:
            self._exact[key] = self._ask("run", factors, None)
        return self._exact[key], unit

    def _ask(self, method: str, factors: list[dict[int, float]], noise: Noise | None) -> list[Any]:
        request = JointReplay(rounds=[], factors={}, precision=self.precision, is_shaped=self.is_shaped)
        request = replace(request, noise=noise, shake=self.shake)
        parts = zip(self.plan.rounds_by_rank(), factors, strict=True)
        requests = [replace(request, rounds=rounds, factors=own) for rounds, own in parts]
        return self.ask([ReplayRequest("together", (method, each)) for each in requests])
