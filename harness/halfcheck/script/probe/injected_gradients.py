"""Tests whether a gradient that a custom function adds by itself, as for a router's balancing loss, holds the scale."""

import math

from halfcheck.record.scaling import ScaleEffect
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.replays import in_true_fp32


class InjectedGradients:
    """Measures that gradient in the first step and, if the script may have scaled it, again under a scale of 1."""

    def __init__(self) -> None:
        self._first: tuple[float, float] | None = None  # its norm, and the loss scale

    @property
    def is_waiting(self) -> bool:
        return self._first is not None

    def effect(self, taped: TapedPass, scale_was_read: bool) -> ScaleEffect | None:
        if not (taped.scaler and taped.custom_kernels()):
            return None
        with in_true_fp32(taped):
            size, scale = taped.injected_norm(), taped.loss.scale
        if not 0 < size < math.inf:
            return None
        if scale != 1 and scale_was_read:
            self._first = size, scale
            return None
        if scale == 1:
            (first_size, scale), self._first = self._first or (math.inf, 1.0), None
            # The batches differ, so this goes by what is halfway in orders of magnitude.
            if first_size / size > math.sqrt(scale):
                return None
        return ScaleEffect("function", taped.source_line, scale, 1 / scale)
