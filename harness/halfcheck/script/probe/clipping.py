"""Wraps gradient clipping, and adds each clip to the histories of the gradients that it applies to."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from halfcheck import torch_internals
from halfcheck.record.loop import Clip, Setup
from halfcheck.script.probe import callers
from halfcheck.script.probe.gradients import GradientTracker
from halfcheck.script.probe.optimizers import OptimizerRegistry
from halfcheck.script.probe.patcher import Call, Patcher
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.scalers import ScalerRegistry
from halfcheck.script.probe.stepping import StepWrappers


@dataclass(kw_only=True)
class ClippingWrappers:
    """The wrappers of torch's clipping functions. A framework's own clipping comes to `observe` too."""

    setup: Setup
    patcher: Patcher
    recorder: ScriptRecorder
    optimizers: OptimizerRegistry
    gradients: GradientTracker
    scalers: ScalerRegistry
    steps: StepWrappers
    _is_clipping: bool = False

    def clip_by_norm(self, original: Call, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        kwargs |= dict(zip(("norm_type", "error_if_nonfinite", "foreach"), args, strict=False))
        if kwargs.get("error_if_nonfinite") and self.optimizers.overflow_is_due():
            kwargs["error_if_nonfinite"] = False
            self.setup.remarks.add(
                f"the clipping at {callers.source_line()} raises on an overflow, which a dynamic scale is bound to "
                "meet. It was let through on the provoked one; pass error_if_nonfinite=False to get past the real ones"
            )
        return self.observe(max_norm, partial(original, parameters, max_norm, **kwargs))

    def clip_with_norm(self, original: Call, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        return self.observe(max_norm, partial(original, parameters, max_norm, *args, **kwargs))

    def clip_by_value(self, original: Call, parameters: Any, clip_value: float, *args: Any, **kwargs: Any) -> Any:
        return self.observe(clip_value, partial(original, parameters, clip_value, *args, **kwargs), by_value=True)

    def observe(self, limit: float, clip: Callable[[], Any], by_value: bool = False) -> Any:
        """Call a function that clips gradients, record what it did to them, and return its result."""
        if self._is_clipping or not self.recorder.is_started:  # one clipping function may call another
            return clip()
        with self.patcher.unobserved():
            self.optimizers.record_script_changes()
        self._is_clipping = True
        try:
            norm = clip()
        finally:
            self._is_clipping = False
        with self.patcher.unobserved():
            line = callers.source_line()
            # The norm of DTensors is one over all ranks already, and reading it could start a collective.
            has_plain_norm = norm is not None and not torch_internals.is_dtensor(norm)
            record = Clip(
                place=line,
                limit=float(limit),
                by_value=by_value,
                norm=float(norm) if has_plain_norm else None,
                may_allow_for_scale=self.scalers.scale_read_since_step,
            )
            found_gradient = self.gradients.after_clipping(record)
            if not found_gradient and not self.steps.current:
                self.setup.remarks.add(f"the clipping at {line} found no gradient that a step had yet to use")
        return norm
