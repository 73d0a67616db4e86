"""Builds a case's workload, and gives the judge a reference for each of its steps."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import nn

from halfcheck.catalog import workloads
from halfcheck.catalog.workloads import exact
from halfcheck.judge.reference import ranges
from halfcheck.judge.reference.interface import Model, Result, Tensors
from halfcheck.judge.reference.noise import Rounding
from halfcheck.judge.reference.step import Rerun
from halfcheck.judge.verdict import Layer
from halfcheck.spec.case import Case
from halfcheck.spec.policy import Policy
from halfcheck.trace.observer import Observation

MATRIX_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)


@dataclass(frozen=True)
class StepReference:
    rerun: Rerun
    step: int
    weights: Tensors
    buffers: Tensors
    observed: Observation

    def _loaded(self) -> Rerun:
        self.rerun.load(self.weights, self.buffers)
        self.rerun.follow(self.observed)
        return self.rerun

    def run(self, noise: Rounding | None = None, scale: float = 1.0, kept: range | None = None) -> Result:
        return self._loaded().run(self.step, noise, scale, kept)

    def peaks(self) -> ranges.Peaks:
        return ranges.peaks(self._loaded(), self.step)

    def layers(self, scale: float) -> list[Layer]:
        return ranges.layers(self._loaded(), self.step, scale)


class WorkloadReferences:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._rerun = Rerun(case, *workloads.build(case))

    def describe(self) -> Model:
        rerun, built_in = self._rerun, workloads.is_built_in(self._case.scenario)
        model = rerun.task.model
        owners = {name: type(model.get_submodule(name.rpartition(".")[0])).__name__ for name in rerun.weights}
        # A user's model may keep some layers in fp32 on purpose.
        half = frozenset(name for name, each in model.named_modules() if built_in and isinstance(each, MATRIX_LAYERS))
        return Model(
            dict(rerun.weights),
            dict(rerun.buffers),
            rerun.trainable,
            owners,
            half,
            built_in,
            exact.is_exact(self._case),
        )

    def at(self, step: int, weights: Tensors, buffers: Tensors, observed: Observation) -> StepReference:
        return StepReference(self._rerun, step, weights, buffers, observed)

    def curve(self, run: int | None) -> np.ndarray:
        return _curve(replace(self._case, strategy="", policy=Policy(), same_as=None), run)


@lru_cache(maxsize=64)
def _curve(case: Case, run: int | None) -> np.ndarray:
    """The losses of an fp32 run, or of the noisy run with this number."""
    reference = Rerun(case, *workloads.build(case))
    masters = {name: reference.weights[name] for name in reference.trainable}
    optimizer = case.scenario.optimizer.build(masters)
    rounding = None if run is None else Rounding(case.dtype, f"{case.seed} drift {run}")
    losses = []
    for step in range(1, case.scenario.steps + 1):
        result = reference.run(step, rounding, case.scenario.scaling.initial)
        for name, master in masters.items():
            master.grad = result.gradients.get(name)
        with torch.no_grad():
            optimizer.step()
        losses.append(result.loss)
    return np.array(losses)
