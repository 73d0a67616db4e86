"""Plays a training loop on plain tensors, and tells the gradient tracker what the probe's wrappers would tell it."""

import torch

from halfcheck import Shard
from halfcheck.record.loop import Clip
from halfcheck.record.passes import Loss
from halfcheck.script.probe.contents import Contents
from halfcheck.script.probe.gradients import GradientTracker
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.provenance import Leaf
from halfcheck.script.probe.window import collect_window
from halfcheck.tape.tape import Value


def weight(*values, dtype=torch.float32):
    return torch.nn.Parameter(torch.tensor(values or (1.0, 2.0, 3.0), dtype=dtype))


def whole(tensor):
    return [Shard.whole(tensor, tensor.shape)]


def leaf(tensor, read, shards, steps_before):
    return Leaf(tensor, Contents(tensor, read), shards, steps_before)


class Loop:
    """Each optimizer is a list of weights, and is known by its position."""

    def __init__(self, *optimizers):
        self.tracker = GradientTracker(whole)
        self.optimizers = optimizers
        self.steps = 0
        self.values = {}

    def record_script_changes(self):
        for tensors in self.optimizers:
            self.tracker.record_script_changes(tensors)

    def taped(self, tensors, line="train.py:1", scale=1.0):
        leaves = {}
        for tensor in tensors:
            value = self.values.setdefault(tensor, Value(tensor.dtype, 0))
            leaves[value] = leaf(tensor, tensor.detach().clone(), whole(tensor), self.steps)
        return TapedPass(
            tape=None,
            leaves=leaves,
            constant_leaves={},
            root_value=0.0,
            loss=Loss(0.0, factor=scale, scale=scale),
            promise=None,
            source_line=line,
            call_stack=hash(line),
            steps_before=self.steps,
        )

    def backward(self, gradients, **details):
        """Add these gradients, by weight, to `.grad`."""
        taped = self.taped(gradients, **details)
        self.record_script_changes()
        self.tracker.before_pass()
        for tensor, gradient in gradients.items():
            tensor.backward(torch.tensor(gradient, dtype=tensor.dtype) * taped.loss.scale)
        self.tracker.after_pass(taped, [tensor for tensor in gradients if tensor in self.tracker.histories])
        return taped

    def unscale(self, scale):
        self.record_script_changes()
        for tensor in self.optimizers[0]:
            tensor.grad /= scale
        self.tracker.after_unscaling(self.optimizers[0], None, scale)

    def clip(self, limit):
        """Return the record of the clip, and whether it found a gradient."""
        self.record_script_changes()
        torch.nn.utils.clip_grad_norm_(self.optimizers[0], limit)
        clip = Clip("train.py:2", limit, by_value=False)
        return clip, self.tracker.after_clipping(clip, set(self.optimizers[0]))

    def step(self, optimizer=0):
        """Return the window of the step."""
        self.record_script_changes()
        working = self.tracker.half_weights_of
        params = {tensor: whole(*working.get(tensor, [tensor])) for tensor in self.optimizers[optimizer]}
        all_owned = {tensor for tensors in self.optimizers for tensor in tensors}
        window = collect_window(self.tracker, params, optimizer, all_owned)
        for taped in window.passes:
            if taped.first_used_in is None:
                taped.first_used_in = self.steps
        self.tracker.after_step(optimizer, params)
        self.steps += 1
        return window


def gradient_in(window, tensor):
    return torch.cat([part.values for part in window.gradients[tensor].parts]).tolist()
