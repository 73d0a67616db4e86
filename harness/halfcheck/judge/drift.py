"""The drift check: a free-running loss curve stays within the band of noisy fp32 runs."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch

from halfcheck.case import Case
from halfcheck.judge import noise
from halfcheck.judge.reference import Reference
from halfcheck.judge.verdict import Finding, Verdict
from halfcheck.policy import Policy

# A curve has hundreds of points, so runs scatter far less than single steps do, and each costs more.
MOST_RUNS = 8


def check(case: Case, verdict: Verdict) -> None:
    shared = replace(case, strategy="", policy=Policy(), same_as=None)  # every strategy is held to the same curves
    fp32 = _curve(shared, None)
    for point, loss in zip(verdict.points, fp32, strict=True):
        point.fp32_loss = float(loss)

    def distance(curve: np.ndarray) -> float:
        return float(np.sqrt(np.mean(np.square(curve / fp32 - 1))))

    error, band = distance(np.array([point.loss for point in verdict.points], dtype=float)), 0.0
    for run in range(MOST_RUNS):
        band = max(band, noise.MARGIN * distance(_curve(shared, run)))
        if error <= band:
            break
    words = f"the loss curve is {error:.3%} (RMS) from fp32's, and the band of noisy runs is {band:.3%}"
    verdict.ran.add("drift")
    verdict.notes.append(f"{words}; the fp32 loss fell from {fp32[0]:.3g} to {fp32[-1]:.3g}")
    if not error <= band:
        verdict.findings.append(Finding("drift", ("drifted",), None, words))


@lru_cache(maxsize=4 * (MOST_RUNS + 1))
def _curve(case: Case, run: int | None) -> np.ndarray:
    """The losses of an fp32 run, or of the noisy run with this number."""
    reference = Reference(case)
    masters = {name: reference.weights[name] for name in reference.trainable}
    optimizer = case.scenario.optimizer.build(masters)
    rounding = None if run is None else noise.Rounding(case.dtype, f"{case.seed} drift {run}")
    losses = []
    for step in range(1, case.scenario.steps + 1):
        result = reference.run(step, rounding, case.scenario.scaling.initial)
        for name, master in masters.items():
            master.grad = result.gradients.get(name)
        with torch.no_grad():
            optimizer.step()
        losses.append(result.loss)
    return np.array(losses)
