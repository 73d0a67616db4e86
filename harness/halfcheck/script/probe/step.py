"""What the probe gathers during one optimizer step on one rank."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from halfcheck import torch_internals
from halfcheck.optimizers.half_state import LostUpdate
from halfcheck.record.scaling import ScalerState
from halfcheck.record.step import Update
from halfcheck.script.probe import callers, distributed, resume_trials, summaries, update_trials, updates
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.gathered import Slices
from halfcheck.script.probe.gradients import GradientTracker
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.optimizers import OptimizerRegistry
from halfcheck.script.probe.orthogonal_updates import OrthogonalUpdates
from halfcheck.script.probe.repetition import Received
from halfcheck.script.probe.samples import Sample
from halfcheck.script.probe.shards import weight_shapes, weights_of
from halfcheck.script.probe.sketches import GradientSketch
from halfcheck.script.probe.snapshot import OptimizerSnapshot
from halfcheck.script.probe.state_digests import StateDigester, inner_optimizers
from halfcheck.script.probe.updates import TensorInputs
from halfcheck.script.probe.window import AccumulationWindow, collect_window
from halfcheck.tensors.store import LazyTensor
from halfcheck.tensors.values import local, local_gradient

# What an optimizer had for each tensor as it began its update: the weight, the gradient, the state and the settings.
UpdateInputs = list[TensorInputs]


@dataclass(frozen=True)
class HandUpdate:
    """A change of the weights that no optimizer of torch's has made."""

    place: str
    earlier: dict[torch.Tensor, LazyTensor]
    """The weights as the last pass before the change read them."""


class OptimizerStep:
    """One step, from the outermost call that begins it, such as `scaler.step`, to the end of that call.

    Within a step, `optimizer.step` may be called once, or never if the step is skipped. An optimizer that wraps another
    calls it a second time, and the innermost call then makes the update.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        optimizers: OptimizerRegistry,
        gradients: GradientTracker,
        frameworks: Frameworks,
        names: WeightNames,
        slices: Slices,
        by_hand: HandUpdate | None = None,
    ) -> None:
        self.by_hand = by_hand
        self.is_stuck = False
        """No step was called. This one stands for those that the script keeps leaving out."""
        self._optimizers = optimizers
        self._gradients = gradients
        self._frameworks = frameworks
        self._slices = slices
        view = optimizers.view(optimizer)
        self.optimizer = optimizer
        self.tracked = view.tracked
        self.engine = view.engine
        self.source_line = by_hand.place if by_hand else callers.source_line()
        self.params = {
            tensor: shards
            for tensor, shards in view.params.items()
            if view.engine or tensor.requires_grad or tensor.grad is not None
        }
        """The tensors that the step may update."""
        self.shapes = weight_shapes(self.params)
        names.learn(self.shapes)
        earlier = by_hand.earlier if by_hand else None
        self.snapshot = OptimizerSnapshot(self.params, partial(frameworks.state, optimizer), names, earlier)
        self.digester = StateDigester(optimizer, self.params, frameworks, self.snapshot.name_of)
        self.summarizer = None
        if summaries.are_wanted() and not self.tracked.provoke:
            state_of = partial(frameworks.state, optimizer)
            self.summarizer = summaries.Summarizer(self.params, state_of, names, earlier or {})
        self.groups = [dict(group) for group in optimizer.param_groups]
        """A copy of each parameter group from the start of the step."""
        self._live_groups = list(optimizer.param_groups)
        self.scaler_state: ScalerState | None = None
        """The state of the scaler before the step."""
        self.measured = Update()
        """How far the update is from the same one in fp32."""
        self.orthogonalized = OrthogonalUpdates(self.params, names)
        self._received: Received = {}
        self._latest_inputs: UpdateInputs | None = None
        self._skipped_by_kernel = False
        self._lost: dict[torch.Tensor, LostUpdate] = {}
        self._has_tried = False
        self._trial: update_trials.PendingTrial | None = None
        self._handed_scaler: object = None
        self.window = AccumulationWindow()
        self._collect_window()

    @property
    def was_skipped(self) -> bool:
        """No optimizer was called, or a fused one was told of an overflow."""
        return not self.by_hand and (self._latest_inputs is None or self._skipped_by_kernel)

    @property
    def received(self) -> Received:
        """The gradient that the update was given for each tensor, where there is a scaler, an engine or a peer."""
        return {} if self.was_skipped else self._received

    def before_update(self, optimizer: Optimizer, kwargs: dict[str, Any]) -> UpdateInputs:
        """Sample what an optimizer has been given and complete the window, just before `optimizer.step(**kwargs)`."""
        self._collect_window()  # since the step began, `scaler.step` may have unscaled, or a closure made passes
        if torch_internals.fused_step_is_skipped(optimizer):
            self._skipped_by_kernel = True
        multiplier = self._frameworks.gradient_factor(optimizer, kwargs)
        fused_scale = torch_internals.fused_loss_scale(optimizer)
        # An optimizer that is handed the scaler itself has to unscale, and to skip, on its own.
        self._handed_scaler = scaler = kwargs.get("grad_scaler")
        if isinstance(scaler, GradScaler) and not torch_internals.has_unscaled(scaler, optimizer):
            fused_scale = torch_internals.scale_tensor(scaler)
        if fused_scale is not None:  # a fused optimizer unscales inside its kernel
            multiplier /= float(fused_scale)
            self.window.unscale_in_kernel(float(fused_scale))
        inputs = []
        self._received = {}
        for group in optimizer.param_groups:
            settings = self._frameworks.settings(optimizer, group)
            group_copy = dict(group)
            peak_lr = self.tracked.peak_lr(self._index_of(group), group)
            for tensor in group["params"]:
                if tensor.grad is None or tensor not in self.params:
                    continue
                sample = Sample(local(tensor), self.params[tensor], seed=self.tracked.steps)
                state = self._frameworks.state(optimizer, tensor)
                inputs.append(TensorInputs.of(tensor, sample, multiplier, state, group_copy, settings, peak_lr))
                self._complete_window(tensor, multiplier)
                if self.summarizer:
                    self.summarizer.note_gradient(tensor, multiplier)
        orthogonalized = (given for given in inputs if self._frameworks.orthogonalizes(optimizer, given.group))
        self.orthogonalized.before_update([given.master for given in orthogonalized])
        self._latest_inputs = inputs
        self._has_tried, self._trial = False, None  # any earlier trial was of an outer optimizer, or of old gradients
        return inputs

    def begin_trial(self, optimizer: Optimizer, step_function: Callable[..., Any], inputs: UpdateInputs) -> None:
        """Have twins take the step that is to come, and try an optimizer without a rule, unless that has been done."""
        for given in inputs:
            updates.step_twin(optimizer, step_function, given, self._frameworks.state(optimizer, given.master))
        if self.tracked.has_faithful_clone is False or self._skipped_by_kernel or self.tracked.provoke:
            return
        if not (self.engine or self.measured.resume):  # an engine saves its optimizer in its own way
            self.measured.resume = resume_trials.if_due(self.tracked, optimizer, step_function, inputs)
        if self._needs_trial(optimizer, inputs) and update_trials.can_be_tried(inputs):
            self._lost = update_trials.lost_to_rounding(optimizer, step_function, inputs)
            if self.tracked.has_faithful_clone is None:
                self._has_tried, self._trial = True, update_trials.begin(optimizer, step_function, inputs)

    def after_update(self, optimizer: Optimizer, step_function: Callable[..., Any], inputs: UpdateInputs) -> None:
        """Compare the update that `step_function` has made with the one that these inputs call for."""
        scaler = self._handed_scaler
        if isinstance(scaler, GradScaler) and torch_internals.has_found_overflow(scaler, optimizer):
            self._skipped_by_kernel = True
        left_to_inner_optimizer = inputs is not self._latest_inputs
        if left_to_inner_optimizer or self._skipped_by_kernel:
            return
        if self._needs_trial(optimizer, inputs):
            self._end_trial(optimizer)
            return
        if self.orthogonalized.leaves_some_out:
            self.measured.not_repeatable.add(f"{type(optimizer).__name__} on its larger matrices")
        for given in inputs:
            tensor = given.master
            if not self._frameworks.orthogonalizes(optimizer, given.group):
                state = self._frameworks.state(optimizer, tensor)
                updates.check(optimizer, given, state, self.snapshot.name_of(tensor), self.measured)
                continue
            if lr := given.group["lr"]:
                self.orthogonalized.after_update(tensor, lr, given.group.get("weight_decay", 0))
            if self.engine and tensor.dim() < 2:  # for a flat buffer, the engine hands on the update as the gradient
                self.window.not_replayable |= weights_of(self.params[tensor])

    def _needs_trial(self, optimizer: Optimizer, inputs: UpdateInputs) -> bool:
        is_known = any(given.settings or self._frameworks.orthogonalizes(optimizer, given.group) for given in inputs)
        # An optimizer that wraps another is judged by that one.
        return not (is_known or inner_optimizers(optimizer) or updates.is_torchs(optimizer))

    def _end_trial(self, optimizer: Optimizer) -> None:
        if self._has_tried:
            self.tracked.has_faithful_clone = bool(self._trial and self._trial.is_faithful())
        if self.tracked.has_faithful_clone is False:
            self.measured.not_repeatable.add(type(optimizer).__name__)
            return
        self.measured.lost_to_rounding |= {self.snapshot.name_of(tensor): lost for tensor, lost in self._lost.items()}
        if self._trial:
            self._trial.add_to(self.measured, self.snapshot.name_of)

    def _complete_window(self, master: torch.Tensor, multiplier: float) -> None:
        """Give the window what shows only at the optimizer's call. It multiplies its gradients by `multiplier`."""
        if master.grad is not None and (self.engine or self.tracked.scaler or distributed.world_size() > 1):
            self._received[master] = GradientSketch.of(local_gradient(master), self.params[master]).times(multiplier)
        if self.engine:  # this is the only moment at which an engine's gradient can be seen
            self.window.gradients[master] = self._received[master]
        elif unclipped := self.window.gradients.get(master):
            self.window.gradients[master] = unclipped.times(multiplier)

    def _collect_window(self) -> None:
        if self.engine:
            self.window.passes = {taped: set(self.shapes) for taped in self.tracked.engine_passes}
        else:
            if not self.by_hand:  # or else the gradients may have been cleared since
                self._optimizers.record_script_changes()
            all_owned = self._optimizers.owned_weights()
            self.window = collect_window(self._gradients, self.params, id(self.tracked), all_owned)
        if not self.snapshot.has_compared(leaves := self.window.leaves):
            with self._slices.serving():
                self.snapshot.compare_with_masters(leaves, self.tracked.last_step)

    def _index_of(self, group: dict[str, Any]) -> int:
        """Return the index of one of the optimizer's groups. A group of an inner optimizer comes after all of them."""
        for index, candidate in enumerate(self._live_groups):
            if candidate is group:
                return index
        return len(self._live_groups)
