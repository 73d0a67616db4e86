"""Wraps gradient clipping, and adds each clip to the histories of the gradients that it applies to."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.record.loop import Clip, Setup
from halfcheck.script.probe import callers
from halfcheck.script.probe.gradients import GradientTracker
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.optimizers import OptimizerRegistry
from halfcheck.script.probe.patcher import Call, Patcher
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.stepping import StepWrappers
from halfcheck.script.probe.usage import UsageTracker
from halfcheck.spec.objective import SAME_FACTOR
from halfcheck.spec.precision import HALF
from halfcheck.tensors.values import local_gradient, norm


@dataclass(kw_only=True)
class ClippingWrappers:
    """The wrappers of torch's clipping functions. A framework's own clipping comes to `observe` too."""

    setup: Setup
    patcher: Patcher
    recorder: ScriptRecorder
    optimizers: OptimizerRegistry
    gradients: GradientTracker
    steps: StepWrappers
    usage: UsageTracker
    names: WeightNames
    _is_clipping: bool = False
    _places_that_clipped: set[str] = field(default_factory=set)

    def clip_by_norm(self, original: Call, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        kwargs |= dict(zip(("norm_type", "error_if_nonfinite", "foreach"), args, strict=False))
        if kwargs.get("error_if_nonfinite") and self.optimizers.overflow_is_due():
            kwargs["error_if_nonfinite"] = False
            self.setup.remarks.add(
                f"the clipping at {callers.source_line()} raises on an overflow, which a dynamic scale is bound to "
                "meet. It was let through on the provoked one; pass error_if_nonfinite=False to get past the real ones"
            )
        return self.clip_with_norm(original, parameters, max_norm, **kwargs)

    def clip_with_norm(self, original: Call, parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        given = _as_list(parameters)
        norm = args[0] if args else kwargs.get("total_norm")
        return self.observe(max_norm, partial(original, given, max_norm, *args, **kwargs), given, given_norm=norm)

    def clip_by_value(self, original: Call, parameters: Any, clip_value: float, *args: Any, **kwargs: Any) -> Any:
        given = _as_list(parameters)
        return self.observe(clip_value, partial(original, given, clip_value, *args, **kwargs), given, by_value=True)

    def observe(
        self,
        limit: float,
        clip: Callable[[], Any],
        given: list[torch.Tensor] | None = None,
        by_value: bool = False,
        given_norm: Any = None,
    ) -> Any:
        """Call a function that clips the `given` tensors' gradients, record what it did, and return its result."""
        if self._is_clipping or not self.recorder.is_started:  # one clipping function may call another
            return clip()
        with self.patcher.unobserved():
            self.optimizers.record_script_changes()
        self._is_clipping = True
        try:
            with self.recorder.paused():
                norm = clip()
        finally:
            self._is_clipping = False
        with self.patcher.unobserved():
            # The norm of DTensors is one over all ranks already, and reading it could start a collective.
            used = given_norm if norm is None else norm
            has_plain_norm = used is not None and not torch_internals.is_dtensor(used)
            record = Clip(
                place=callers.source_line(),
                limit=float(limit),
                by_value=by_value,
                norm=float(used) if has_plain_norm else None,
                may_allow_for_scale=self.recorder.dataflow.scale_was_read,
            )
            found_gradient = self.gradients.after_clipping(record, None if given is None else set(given))
            self._note_whether_idle(record, found_gradient or self._is_unseen(given))
            if given and record.kept < 1 and not by_value:
                self._weigh_bystanders(record, given)
        return norm

    def _is_unseen(self, given: list[torch.Tensor] | None) -> bool:
        """Tell whether a call has clipped gradients that may yet be copied to masters, or that an engine keeps."""
        if self.steps.current and self.steps.current.engine:
            return True
        filled = [tensor for tensor in given or () if tensor.grad is not None]
        half_weights = [tensor for tensor in filled if tensor.dtype in HALF and tensor not in self.gradients.histories]
        return bool(half_weights) or any(tensor in self.gradients.half_weights_of for tensor in filled)

    def _note_whether_idle(self, clip: Clip, found_gradient: bool) -> None:
        if found_gradient:
            self._places_that_clipped.add(clip.place)
            self.setup.idle_clips.pop(clip.place, None)
        elif clip.place not in self._places_that_clipped and clip.limit < math.inf:  # such a call only measures
            self.setup.idle_clips[clip.place] = clip.limit

    def _weigh_bystanders(self, clip: Clip, given: list[torch.Tensor]) -> None:
        """Measure how much of a norm came from gradients that no optimizer holds, and so unscales or clears."""
        squares = {tensor: norm(local_gradient(tensor)) ** 2 for tensor in given if tensor.grad is not None}
        owned = self.optimizers.owned_weights()
        unheld = [tensor for tensor in squares if tensor in self.usage.reached and tensor not in owned]
        total = sum(squares.values())
        if not (unheld and 0 < total < math.inf):
            return
        clip.unheld_share = sum(squares[tensor] for tensor in unheld if self.usage.is_piling_up(tensor)) / total
        scaled = [tensor for tensor in unheld if self.usage.scale_in(tensor) != 1]
        if clip.scale == 1 and sum(squares[tensor] for tensor in scaled) > SAME_FACTOR * total:
            self.names.learn(scaled)
            clip.scale = self.usage.scale_in(scaled[0])
            clip.scaled_bystander = self.names[scaled[0]]


def _as_list(parameters: Any) -> list[torch.Tensor]:
    return [parameters] if torch.is_tensor(parameters) else list(parameters)
