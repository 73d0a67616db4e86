"""Measures how far the loss curve of a free run is from fp32's, against the band of noisy fp32 runs."""

from dataclasses import dataclass

import numpy as np

from halfcheck.record.step import StepRecord
from halfcheck.replay import noise
from halfcheck.spec.expectations import LossCurves

# A curve has hundreds of points, so runs scatter far less than single steps do, and each costs more.
MOST_RUNS = 8


@dataclass(frozen=True)
class Drift:
    fp32: np.ndarray
    error: float
    band: float

    def __str__(self) -> str:
        return f"the loss curve is {self.error:.3%} (RMS) from fp32's, and the band of noisy runs is {self.band:.3%}"


def measure(curves: LossCurves, steps: list[list[StepRecord]]) -> Drift:
    """Measure the drift of the losses in these records, which are by step and rank."""
    # In a pipeline, only the last stage has a loss.
    losses = np.array([np.mean([each.loss for each in records if each.loss is not None]) for records in steps])
    fp32 = curves(None)

    def distance(curve: np.ndarray) -> float:
        return float(np.sqrt(np.mean(np.square(curve / fp32 - 1))))

    error, band = distance(losses), 0.0
    for run in range(MOST_RUNS):
        band = max(band, noise.MARGIN * distance(curves(run)))
        if error <= band:
            break
    return Drift(fp32, error, band)
