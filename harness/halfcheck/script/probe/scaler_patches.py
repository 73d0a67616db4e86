"""Wraps torch's GradScaler, to see a script scale its loss, unscale its gradients and step through the scaler."""

from dataclasses import dataclass, field
from typing import Any

from torch.amp import GradScaler

from halfcheck.script.probe import callers
from halfcheck.script.probe.gradients import GradientTracker
from halfcheck.script.probe.optimizers import OptimizerRegistry, tensors_of
from halfcheck.script.probe.patcher import Call, Patcher
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.scalers import ScalerRegistry
from halfcheck.script.probe.stepping import StepWrappers


@dataclass(kw_only=True)
class ScalerWrappers:
    """The wrappers of GradScaler's methods. A subclass is wrapped too, when its first instance is created."""

    patcher: Patcher
    recorder: ScriptRecorder
    scalers: ScalerRegistry
    optimizers: OptimizerRegistry
    gradients: GradientTracker
    steps: StepWrappers
    _wrapped_classes: set[type] = field(default_factory=set)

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

    def _scale(self, original: Call, scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled():
            self.scalers.last_used = scaler
        with self.recorder.scaling_loss():
            return original(scaler, *args, **kwargs)

    def _unscale(self, original: Call, scaler: GradScaler, optimizer: Any) -> None:
        with self.patcher.unobserved():
            self.optimizers.record_script_changes()
        original(scaler, optimizer)
        with self.patcher.unobserved():
            self.gradients.after_unscaling(tensors_of(optimizer) if scaler.is_enabled() else [])

    def _step(self, original: Call, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        with self.steps.stepping(optimizer):
            if scaler.is_enabled():
                self.steps.note_scaler(scaler)
            return original(scaler, optimizer, *args, **kwargs)

    def _update(self, original: Call, scaler: GradScaler, new_scale: Any = None) -> None:
        original(scaler, new_scale)
        with self.patcher.unobserved():
            self.scalers.grad_scaler_reader(scaler).after_update(set_by_hand=new_scale is not None)

    def _get_scale(self, original: Call, scaler: GradScaler) -> float:
        if not callers.is_within(callers.calling_module(), callers.LIBRARIES):
            self.scalers.scale_read_since_step = True
            self.scalers.scale_read_since_backward = True
        return original(scaler)
