"""Finds the steps of a script that has no optimizer of torch's, or that steps it inside the backward pass.

A step by hand is noticed at the next backward pass, when most weights are no longer those that the last pass read.
"""

import weakref
from dataclasses import dataclass, field

import torch
from torch import nn

from halfcheck.script.probe.dataflow import Access
from halfcheck.script.probe.optimizers import OptimizerRegistry
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.step import HandUpdate
from halfcheck.script.probe.stepping import StepWrappers
from halfcheck.script.probe.unwatched import UnwatchedSteps
from halfcheck.tensors.store import LazyTensor
from halfcheck.tensors.values import is_empty, local, same


@dataclass(kw_only=True)
class HandUpdates:
    """Compares the weights from one backward pass to the next."""

    recorder: ScriptRecorder
    optimizers: OptimizerRegistry
    steps: StepWrappers
    unwatched: UnwatchedSteps
    _read: dict[torch.Tensor, LazyTensor] = field(default_factory=dict)  # by the passes since the last step
    _last_pass: str = ""
    _access: Access = field(default_factory=Access)
    _earlier_leaves: weakref.WeakValueDictionary[int, torch.Tensor] = field(default_factory=weakref.WeakValueDictionary)

    def start_taping(self) -> None:
        """Begin to tape at the first backward pass of a script that has made no optimizer."""
        if not self.optimizers.has_seen_optimizer:
            self.recorder.start()
            self.unwatched.taping_began_late()

    def report_step_if_taken(self) -> None:
        optimizer = None if self.recorder.scope.running_pass else self.optimizers.by_hand
        # A few weights may change for other reasons, as an embedding with `max_norm` does.
        changed = sum(not same(earlier, local(weight)) for weight, earlier in self._read.items()) if optimizer else 0
        if optimizer and changed and changed >= len(self._read) / 2:
            place = self._access.written_at or f"a line after {self._last_pass}"
            self.steps.report_hand_update(optimizer, HandUpdate(place, self._read))
            self._read = {}

    def before_pass(self, taped: TapedPass) -> None:
        """Take the weights that a pass is about to reach for ones that the script may update."""
        leaves = list(taped.leaves.values())
        if self.optimizers.has_seen_optimizer:
            leaves = [leaf for leaf in leaves if leaf.tensor in self.optimizers.stepped_in_backward]
        weights = [leaf for leaf in leaves if isinstance(leaf.tensor, nn.Parameter)]
        # A model may consist of plain tensors. Unlike an input, such a tensor is there again in the next pass.
        weights = weights or [leaf for leaf in leaves if id(leaf.tensor) in self._earlier_leaves]
        self._earlier_leaves.update({id(leaf.tensor): leaf.tensor for leaf in leaves})
        if not weights:
            return
        has_gradient = any(leaf.tensor.grad is not None and not is_empty(local(leaf.tensor.grad)) for leaf in weights)
        if has_gradient and not self.optimizers.by_hand:
            self.unwatched.excuse_step()
        self.optimizers.hold_by_hand(leaf.tensor for leaf in weights)
        self._last_pass = taped.source_line
        for leaf in weights:
            leaf.contents.secure(whole=True)  # the update may be made out of torch's sight
            self._read[leaf.tensor] = leaf.contents.load()
            self.recorder.dataflow.watch(leaf.tensor, self._access)
