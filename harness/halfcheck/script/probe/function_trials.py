"""Tests whether the loss scale changes what the backward passes of the script's custom functions do.

The scale changes nothing if the gradient is proportional to the one at the root. Two ways to break that are tested: a
gradient that a function adds by itself, as for a router's balancing loss, and a limit, as in a clamp.
"""

import math

from halfcheck.record.scaling import ScaleEffect
from halfcheck.replay.noise import MARGIN
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.true_fp32 import in_true_fp32
from halfcheck.spec.objective import SAME_FACTOR


class FunctionTrials:
    """Tests the first step and, if the script may have scaled an added gradient itself, one at a scale of 1 too."""

    def __init__(self) -> None:
        self._added: tuple[float, float] | None = None  # the norm of that gradient, and the loss scale

    @property
    def is_waiting(self) -> bool:
        return self._added is not None

    def effect(self, taped: TapedPass, scale_was_read: bool) -> ScaleEffect | None:
        if not (taped.scaler and taped.custom_kernels()):
            return None
        if 0 < (added := math.hypot(*_norms(taped, 0.0))) < math.inf:
            return self._of_added_gradient(taped, added, scale_was_read)
        if scale_was_read or taped.loss.scale == 1:
            return None
        # Half the scale shows a limit as well as no scale would, and lets no more underflow inside the function.
        pairs = list(zip(_norms(taped, 1.0), _norms(taped, 0.5), strict=True))
        noticeable = SAME_FACTOR**2 * max((whole for whole, _ in pairs), default=0)
        ratios = [whole / (2 * half) for whole, half in pairs if half > noticeable]
        ratio = max(ratios, key=lambda each: abs(each - 1), default=1.0)
        # A function with a state of its own, such as a seed that it counts up, differs between any two replays.
        if abs(ratio - 1) > MARGIN * SAME_FACTOR and _is_repeatable(taped, [whole for whole, _ in pairs]):
            return ScaleEffect("function", taped.source_line, taped.loss.scale, ratio)
        return None

    def _of_added_gradient(self, taped: TapedPass, added: float, scale_was_read: bool) -> ScaleEffect | None:
        scale = taped.loss.scale
        if scale != 1 and scale_was_read:
            self._added = added, scale
            return None
        if scale == 1:
            (first, scale), self._added = self._added or (math.inf, 1.0), None
            # The batches differ, so this goes by what is halfway in orders of magnitude.
            if first / added > math.sqrt(scale):
                return None
        return ScaleEffect("added_gradient", taped.source_line, scale, 1 / scale)


def _is_repeatable(taped: TapedPass, norms: list[float]) -> bool:
    return all(
        math.isclose(one, again, rel_tol=SAME_FACTOR) for one, again in zip(norms, _norms(taped, 1.0), strict=True)
    )


def _norms(taped: TapedPass, at_root: float) -> list[float]:
    with in_true_fp32(taped):
        return taped.gradient_norms(at_root)
