"""Gathers what led up to an optimizer step: its backward passes, their gradient, and what the script did to that."""

import math
from dataclasses import dataclass, field

import torch

from halfcheck.record.loop import Clip, Edit
from halfcheck.script.probe.gradients import GradientHistory, GradientTracker
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.shards import OwnedParams, Weight, weight_shapes, weights_of
from halfcheck.tensors.store import LazyTensor, TensorFile
from halfcheck.tensors.values import is_empty, local, norm


@dataclass
class AccumulationWindow:
    """The gradient histories of all of one optimizer's tensors, joined at the moment when it steps.

    Behind an engine there are no histories, and `OptimizerStep` fills in the passes and the gradients itself.
    """

    passes: dict[TapedPass, set[Weight]] = field(default_factory=dict)
    """Each backward pass that counts in the step, with the weights for which it counts."""
    gradients: dict[torch.Tensor, LazyTensor | None] = field(default_factory=dict)
    """Each master's gradient, to compare with the replay: before clipping or, behind an engine, after it."""
    not_replayable: set[Weight] = field(default_factory=set)
    """The weights whose gradient no replay can give: it came from no backward pass, or an engine hides it."""
    left_over: dict[Weight, str] = field(default_factory=dict)
    """The weights whose gradient should have been cleared, each with the line of the pass that made it."""
    discarded: list[TapedPass] = field(default_factory=list)
    """The passes whose gradient was cleared before this optimizer had used it."""
    clips: list[Clip] = field(default_factory=list)
    edit: Edit | None = None
    unscaled: bool = False

    @property
    def is_empty(self) -> bool:
        """Nothing led up to the step, as when a framework steps on zeros to create the optimizer's state."""
        has_gradient = not all(map(is_empty, self.gradients.values()))  # it may have come from other ranks
        return not (self.passes or self.discarded or self.not_replayable or self.left_over or has_gradient)

    def lost_micro_batches(self, weights: set[Weight]) -> list[TapedPass]:
        """Return the discarded passes that look like micro-batches of this step.

        Scripts discard other passes on purpose: one that another optimizer has used, one that also reaches a tensor
        outside `weights`, as an adversarial attack does, and one from other calls than the passes that count.
        """
        counting = {_origin(taped) for taped in self.passes}
        lost = []
        for taped in self.discarded:
            was_used = taped.first_used_in is not None or taped in self.passes
            if not was_used and taped.reached <= weights and (not counting or _origin(taped) in counting):
                lost.append(taped)
        return lost


def collect_window(
    tracker: GradientTracker, params: OwnedParams, optimizer_id: int, all_owned: set[Weight]
) -> AccumulationWindow:
    """Return the window of an optimizer that updates `params`. `all_owned` has the weights of all optimizers."""
    window = AccumulationWindow()
    file = TensorFile()
    edits = []
    for tensor, shards in params.items():
        history = tracker.histories.get(tensor) or GradientHistory()
        weights = weights_of(shards)
        if optimizer_id in history.used_by:
            window.gradients[tensor] = None
            _add_used_history(window, history, weights)
            continue
        window.gradients[tensor] = history.sum_of_passes(file)
        _add_fresh_history(window, history, weights)
        if tensor in tracker.half_weight_of and history.last_seen is not None and tensor.grad is not None:
            # Whatever the script did on the way from the half weight to its master counts as an edit.
            edits.append(Edit(before=norm(history.last_seen), after=norm(local(tensor.grad)), scaled=False))
        elif history.edit and history.passes:
            edits.append(history.edit)
    if edits:
        window.edit = Edit(
            before=math.hypot(*(edit.before for edit in edits)),
            after=math.hypot(*(edit.after for edit in edits)),
            scaled=all(edit.scaled for edit in edits),
        )
    _add_left_over_from_other_optimizers(window, set(weight_shapes(params)), all_owned)
    return window


def _add_used_history(window: AccumulationWindow, history: GradientHistory, weights: set[Weight]) -> None:
    """Add a gradient that has seen no backward pass since this optimizer last stepped on it."""
    if history.edit:
        window.not_replayable |= weights
    elif history.passes and not is_empty(history.last_seen):
        window.left_over |= dict.fromkeys(weights, history.passes[-1].source_line)


def _add_fresh_history(window: AccumulationWindow, history: GradientHistory, weights: set[Weight]) -> None:
    for taped in history.passes:
        window.passes.setdefault(taped, set()).update(weights)
    if history.left_over_from:
        window.left_over |= dict.fromkeys(weights, history.left_over_from)
    if history.edit and not history.passes and history.after_last_pass is None:
        window.not_replayable |= weights
    if history.unscaled:
        window.unscaled = True
    for taped in history.discarded:
        if taped not in window.discarded:
            window.discarded.append(taped)
    for clip in history.clips:
        if clip not in window.clips:
            window.clips.append(clip)


def _add_left_over_from_other_optimizers(
    window: AccumulationWindow, owned: set[Weight], all_owned: set[Weight]
) -> None:
    """Find the passes that were made for another optimizer, and that are still in this one's gradients.

    A generator's pass also fills its discriminator's gradients. Those have to be cleared before the discriminator's
    own pass, which is recognised by coming after the generator's step and reaching no other optimizer's weights.
    """
    others = all_owned - owned
    for taped, weights in window.passes.items():
        if taped.first_used_in is None or taped.reached.isdisjoint(others):
            continue
        later_passes = [later for later in window.passes if later.steps_before > taped.first_used_in]
        if any(later.reached.isdisjoint(others) for later in later_passes):
            window.left_over |= dict.fromkeys(weights, taped.source_line)


def _origin(taped: TapedPass) -> tuple[int, frozenset[object]]:
    """Return what the micro-batches of one step share: the calls that made them, and the weights' values."""
    return taped.call_stack, frozenset(taped.leaves)
