"""Turns the records of a script's step into evidence for the judge: what was promised, and the replay in fp32."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from halfcheck.errors import NoReference
from halfcheck.judge import objective
from halfcheck.judge.evidence import Evidence, Fp32Step
from halfcheck.judge.gradient import sketches
from halfcheck.record.loop import Loop
from halfcheck.record.step import StepRecord
from halfcheck.replay.interface import Peaks, Reference, Result
from halfcheck.replay.noise import Noise
from halfcheck.replay.totals import Totals
from halfcheck.script.messages import ReplayRequest
from halfcheck.script.probe.shaking import Shake
from halfcheck.spec.expectations import Expectations, LossWeights
from halfcheck.spec.precision import DTYPES, coarsest

AskRanks = Callable[[list[ReplayRequest]], list[Any]]  # puts one request to each rank, and returns their answers


def loop_of(record: StepRecord) -> Loop:
    """Return the part that every record of a script has."""
    assert record.loop
    return record.loop


def of_step(records: list[StepRecord], ask: AskRanks) -> Evidence:
    """Return the evidence for a step in which each rank has run the whole model."""
    if any(record.weights.shapes != records[0].weights.shapes for record in records):
        raise NoReference(
            "the ranks train different weights, and no exchange was seen that joins their forward passes. That is so "
            "under a pipeline's schedule that splits each backward pass, which cannot be followed"
        )
    calibration = sketches.calibration([record.gradients.sketches for record in records if record.gradients])
    return with_reference(records, RankReplays(ask, objective.promised(records), precision_of(records), calibration))


def precision_of(records: list[StepRecord]) -> torch.dtype:
    """Return the coarsest dtype in which a step has computed, or has exchanged tensors."""
    computed_in = {name for record in records for name in record.precision.computed_in}
    reduced_in = {name for record in records for name in loop_of(record).setup.reduced_in}
    return DTYPES[coarsest(computed_in | reduced_in)]


def with_reference(records: list[StepRecord], reference: Reference) -> Evidence:
    first, loop = records[0], loop_of(records[0])
    if any(record.optimizer.number != first.optimizer.number for record in records):
        raise NoReference("the ranks step different optimizers")
    micro_batches = max(len(first.passes), 1)
    expected = Expectations(
        dtype=precision_of(records),
        seed=first.optimizer.number,
        ranks=len(records),
        micro_batches=micro_batches,
        full_window=micro_batches,
        loss_weights=objective.promised(records),
        groups=[group.names for group in first.optimizer.groups],
        # Where the script itself clips, the gradient is recorded before that.
        clip_norm=loop.clips[0].limit if loop.has_engine and loop.clips else None,
        skips_overflows=first.scale.state is not None,
    )
    has_fp16 = any("fp16" in record.precision.computed_in for record in records)
    fp32 = Fp32Step(
        reference,
        scale=first.loss_scale,
        narrowest=torch.float16 if has_fp16 else expected.dtype,
        takes_norm=loop.has_engine or bool(loop.clips),
    )
    return Evidence(records, expected, fp32)


@dataclass(frozen=True)
class RankReplays:
    """A `Reference` for which each rank of the script replays its own passes."""

    ask: AskRanks
    loss_weights: LossWeights
    precision: torch.dtype
    calibration: dict[str, float]
    """The factor on each weight's sketch."""
    shake: Shake | None = None

    def run(self, noise: Noise | None = None, scale: float = 1.0, kept: range | None = None) -> Result:
        requests = []
        for rank, weights in enumerate(self.loss_weights):
            if kept is not None:
                weights = [weight if index in kept else 0.0 for index, weight in enumerate(weights)]
            arguments = (weights, noise and noise.named(rank), scale, self.precision, self.shake)
            requests.append(ReplayRequest("run", arguments))
        results: list[Result] = self.ask(requests)
        totals = Totals(noise if len(results) > 1 else None, self.precision)
        for result in results:
            for name, gradient in result.gradients.items():
                totals.add(name, gradient * (self.calibration.get(name, 1.0) / len(results)))
        gradients = totals.over(scale)
        loss = sum(each.loss for each in results) / len(results)
        return replace(results[0], gradients=gradients, loss=loss, kinked=any(each.kinked for each in results))

    def reweighted(self, loss_weights: LossWeights) -> Self:
        return replace(self, loss_weights=loss_weights)

    def with_added_terms(self, factor: float) -> None:
        return None  # a script's added terms count as the script weighs them

    def peaks(self) -> Peaks:
        peaks: list[Peaks] = self._ask_all("peaks")
        return Peaks(max(each.forward for each in peaks), sum(each.backward for each in peaks))

    def unfaithful(self) -> list[str]:
        return [place for places in self._ask_all("unfaithful") for place in places]

    def _ask_all(self, method: str) -> list[Any]:
        return self.ask([ReplayRequest(method)] * len(self.loss_weights))
