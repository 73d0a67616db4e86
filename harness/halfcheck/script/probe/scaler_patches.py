"""Wraps torch's GradScaler, to see a script scale its loss, unscale its gradients and step through the scaler."""

import inspect
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.amp import GradScaler

from halfcheck import torch_internals
from halfcheck.record.loop import Setup
from halfcheck.script.probe import callers
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.gradients import GradientTracker
from halfcheck.script.probe.optimizers import OptimizerRegistry, tensors_of
from halfcheck.script.probe.patcher import Call, Patcher
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.scalers import ScalerRegistry
from halfcheck.script.probe.stepping import StepWrappers
from halfcheck.tensors.values import floats


@dataclass(kw_only=True)
class ScalerWrappers:
    """The wrappers of GradScaler's methods. A subclass is wrapped too, when its first instance is created."""

    setup: Setup
    frameworks: Frameworks
    patcher: Patcher
    recorder: ScriptRecorder
    scalers: ScalerRegistry
    optimizers: OptimizerRegistry
    gradients: GradientTracker
    steps: StepWrappers
    _wrapped_classes: set[type] = field(default_factory=set)
    _switched_off: weakref.WeakKeyDictionary[GradScaler, str] = field(default_factory=weakref.WeakKeyDictionary)
    _is_inside: bool = False

    def wrap_class(self, scaler_class: type) -> None:
        self._wrapped_classes.add(scaler_class)
        wrappers: dict[str, Call] = {
            "__init__": self._init,
            "scale": self._scale,
            "unscale_": self._unscale,
            "step": self._step,
            "update": self._update,
            "get_scale": self._get_scale,
        }
        for name, wrapper in wrappers.items():
            if name in vars(scaler_class):
                self.patcher.wrap(scaler_class, name, wrapper)

    def _init(self, original: Call, scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        for base in type(scaler).__mro__:
            if issubclass(base, GradScaler) and base not in self._wrapped_classes:
                self.wrap_class(base)
        if original.__qualname__ == "GradScaler.__init__" and not scaler.is_enabled() and not torch.cuda.is_available():
            given = inspect.signature(original).bind(scaler, *args, **kwargs).arguments
            if given.get("enabled", True) and not self.frameworks.made_this_call():
                self._switched_off[scaler] = f"the CUDA GradScaler from {callers.source_line()}"

    def _scale(self, original: Call, scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        with self.recorder.scaling_loss():
            result = original(scaler, *args, **kwargs)
        if scaler in self._switched_off:
            self.setup.needs_gpu.add(self._switched_off[scaler])
        if scaler.is_enabled() and (scale := torch_internals.scale_tensor(scaler)) is not None:
            self.scalers.last_used = scaler
            with self.patcher.unobserved():
                self.recorder.dataflow.mark_scale(scale)
                for tensor in floats(result):
                    if not tensor.requires_grad:  # it may become the gradient that a backward pass starts from
                        self.recorder.dataflow.mark_scaled(tensor, float(scale))
        return result

    def _unscale(self, original: Call, scaler: GradScaler, optimizer: Any) -> None:
        if self._is_inside or not (self.recorder.is_started and scaler.is_enabled()):
            return original(scaler, optimizer)
        with self.patcher.unobserved():
            self.optimizers.record_script_changes()
        with self._inside():
            original(scaler, optimizer)
        with self.patcher.unobserved():
            self.gradients.after_unscaling(tensors_of(optimizer), scaler, scaler.get_scale())

    def _step(self, original: Call, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        with self.steps.stepping(optimizer):
            if scaler.is_enabled():
                self.steps.note_scaler(scaler)
            return original(scaler, optimizer, *args, **kwargs)

    def _update(self, original: Call, scaler: GradScaler, new_scale: Any = None) -> None:
        if self._is_inside or not (self.recorder.is_started and scaler.is_enabled()):
            return original(scaler, new_scale)
        with self.patcher.unobserved():
            reader = self.scalers.grad_scaler_reader(scaler)
            before = reader.read()
            saw_overflow = reader.saw_overflow
        with self._inside():
            original(scaler, new_scale)
        with self.patcher.unobserved():
            reader.after_update(before, saw_overflow, set_by_hand=new_scale is not None)

    def _get_scale(self, original: Call, scaler: GradScaler) -> float:
        reader = callers.calling_module(past=("torch.amp",))  # `state_dict` holds the scale too
        if not (self._is_inside or callers.is_within(reader, callers.LIBRARIES)):
            self.recorder.dataflow.scale_was_read = True
        return original(scaler)

    @contextmanager
    def _inside(self) -> Iterator[None]:
        """Run a scaler's own method. It may call that of its base class, and its operators are not the script's."""
        self._is_inside = True
        try:
            with self.recorder.paused():
                yield
        finally:
            self._is_inside = False
