"""Measures the distance between two runs' tensors from their marks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from halfcheck.replay import noise, short_sketch
from halfcheck.report.fingerprint import TensorMark
from halfcheck.spec.precision import DTYPES


@dataclass(frozen=True)
class Gap:
    """How far apart one tensor is in the two runs."""

    name: str
    distance: float
    """The best estimate."""
    at_least: float
    """What is left of that if the sketch has overstated it as far as it can."""
    allowed: float
    norm: float
    """The larger of the tensor's two norms."""

    @property
    def is_beyond(self) -> bool:
        return self.at_least > self.allowed

    @property
    def share(self) -> float:
        return self.distance / self.norm if self.norm else 0.0


def between(
    name: str, size: int, one: TensorMark | None, two: TensorMark | None, allowed: float, factor: float = 1.0
) -> Gap:
    """Return the gap between the first tensor, times `factor`, and the second. Each has `size` elements."""
    norms = (abs(factor) * norm_of(one), norm_of(two))
    sketched = float(np.linalg.norm(factor * _sketch_of(one) - _sketch_of(two)))
    least, most = abs(norms[0] - norms[1]), sum(norms)  # the norms are exact
    distance = min(max(sketched, least), most)
    return Gap(name, distance, min(max(sketched / short_sketch.stretch(size), least), most), allowed, max(norms))


def beyond(gaps: Iterable[Gap]) -> list[Gap]:
    """Return the gaps that rounding cannot explain, the plainest first."""
    return sorted((gap for gap in gaps if gap.is_beyond), key=lambda gap: gap.allowed / gap.at_least)


def total_share(gaps: Iterable[Gap]) -> float:
    """Return the distance of all these tensors together, over their norm."""
    gaps = list(gaps)
    norm = math.hypot(*(gap.norm for gap in gaps))
    return math.hypot(*(gap.distance for gap in gaps)) / norm if norm else 0.0


def norm_of(mark: TensorMark | None) -> float:
    return mark.norm if mark else 0.0


def unit(dtype: str) -> float:
    return noise.unit(DTYPES[dtype])


def storage_error(dtypes: Iterable[str], norm: float, size: int) -> float:
    """Return how far apart copies of one tensor can be that have been rounded to these dtypes."""
    error = 0.0
    for dtype in dtypes:
        limits = torch.finfo(DTYPES[dtype])
        error += unit(dtype) * norm + limits.smallest_normal * limits.eps * math.sqrt(size)
    return error


def _sketch_of(mark: TensorMark | None) -> np.ndarray:
    return mark.sketch if mark else np.zeros(1)
