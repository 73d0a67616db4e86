"""Gathers what led up to an optimizer step: its backward passes, their gradient, and what the script did to that."""

import math
from dataclasses import dataclass, field, replace

import torch

from halfcheck.record.loop import Clip, Edit
from halfcheck.record.passes import Unscaling
from halfcheck.script.probe.gradients import GradientTracker
from halfcheck.script.probe.history import GradientHistory
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.provenance import Leaf
from halfcheck.script.probe.shards import OwnedParams, Weight, weight_shapes, weights_of
from halfcheck.script.probe.sketches import GradientSketch, is_empty
from halfcheck.spec.objective import is_same_factor
from halfcheck.tensors.values import local, norm


@dataclass
class AccumulationWindow:
    """The gradient histories of all of one optimizer's tensors, joined at the moment when it steps.

    Behind an engine there are no histories, and `OptimizerStep` fills in the passes and the gradients itself.
    """

    passes: dict[TapedPass, set[Weight]] = field(default_factory=dict)
    """Each backward pass that counts in the step, with the weights for which it counts."""
    gradients: dict[torch.Tensor, GradientSketch | None] = field(default_factory=dict)
    """Each master's gradient, to compare with the replay: before clipping or, behind an engine, after it."""
    not_replayable: set[Weight] = field(default_factory=set)
    """The weights whose gradient no replay can give: it came from no backward pass, or an engine hides it."""
    left_over: dict[Weight, str] = field(default_factory=dict)
    """The weights whose gradient should have been cleared, each with the line of the pass that made it."""
    discarded: list[TapedPass] = field(default_factory=list)
    """The passes whose gradient was cleared before this optimizer had used it."""
    clips: list[Clip] = field(default_factory=list)
    edit: Edit | None = None
    clipped_by: dict[torch.Tensor, float] = field(default_factory=dict)
    """For each master whose gradient the script has changed by hand, the factor that clipping has put on it."""
    unscaled: bool = False
    unscalings: dict[TapedPass, dict[Unscaling, None]] = field(default_factory=dict)
    """What scalers have done to the gradients of each pass."""

    @property
    def is_empty(self) -> bool:
        """Nothing led up to the step, as when a framework steps on zeros to create the optimizer's state."""
        has_gradient = not all(map(is_empty, self.gradients.values()))  # it may have come from other ranks
        return not (self.passes or self.discarded or self.not_replayable or self.left_over or has_gradient)

    @property
    def leaves(self) -> list[Leaf]:
        """The weights as the window's forward passes read them."""
        return list(dict.fromkeys(leaf for taped in (*self.discarded, *self.passes) for leaf in taped.leaves.values()))

    def unscale_in_kernel(self, scale: float) -> None:
        """Note that a fused optimizer divides all gradients by this scale."""
        self.unscaled = True
        for taped, unscalings in self.unscalings.items():
            self.unscalings[taped] = {replace(each, divisor=each.divisor * scale): None for each in unscalings}

    def lost_micro_batches(self, weights: set[Weight]) -> list[TapedPass]:
        """Return the wasted passes that come from the same calls as those which count, or all if none counts."""
        counting = {_origin(taped) for taped in self.passes}
        # A script that sets gradients by hand may have put in what it has read from the cleared ones.
        is_set_by_hand = bool(self.edit or self.not_replayable)
        wasted = [taped for taped in self._wasted(weights) if not (taped.was_read and is_set_by_hand)]
        return [taped for taped in wasted if not counting or _origin(taped) in counting]

    def unused_passes(self, weights: set[Weight]) -> list[TapedPass]:
        """Return the other wasted passes, if the script has not even read their gradient."""
        lost = self.lost_micro_batches(weights)
        return [taped for taped in self._wasted(weights) if taped not in lost and not taped.was_read]

    def dropped_overflows(self) -> list[TapedPass]:
        """Return the scaled passes with a finite loss whose gradient overflowed, and was cleared without a step."""
        dropped = [taped for taped in self.discarded if taped.overflowed and taped.first_used_in is None]
        return [taped for taped in dropped if taped.scaler and math.isfinite(taped.loss.value)]

    def _wasted(self, weights: set[Weight]) -> list[TapedPass]:
        """Return the discarded passes that were of no use to anything else.

        Another optimizer may have used a pass, or it may also reach a tensor outside `weights`, as an adversarial
        attack does. A window that overflowed is discarded for good reason.
        """
        last_overflow = max((at for at, taped in enumerate(self.discarded) if taped.overflowed), default=-1)
        unused = [taped for taped in self.discarded[last_overflow + 1 :] if taped.first_used_in is None]
        return [taped for taped in unused if taped not in self.passes and taped.reached <= weights]


def collect_window(
    tracker: GradientTracker, params: OwnedParams, optimizer_id: int, all_owned: set[Weight]
) -> AccumulationWindow:
    """Return the window of an optimizer that updates `params`. `all_owned` has the weights of all optimizers."""
    window = AccumulationWindow()
    edits = []
    for tensor, shards in params.items():
        history = tracker.histories.get(tensor) or GradientHistory()
        weights = weights_of(shards)
        if optimizer_id in history.used_by:
            window.gradients[tensor] = None
            _add_used_history(window, history, weights)
            continue
        window.gradients[tensor] = history.sum_of_passes()
        _add_fresh_history(window, history, weights)
        if history.edit:
            window.clipped_by[tensor] = history.clipped_by
        if tensor in tracker.half_weights_of and history.last_seen is not None and tensor.grad is not None:
            # Whatever the script did on the way from the half weight to its master counts as an edit.
            edits.append(Edit(before=history.last_seen.norm, after=norm(local(tensor.grad)), scaled=False))
        elif history.edit and history.passes:
            edits.append(history.edit)
    if edits:
        window.edit = Edit(
            before=math.hypot(*(edit.before for edit in edits)),
            after=math.hypot(*(edit.after for edit in edits)),
            scaled=any(edit.scaled for edit in edits),
            is_scalar=_is_one_factor(edits, window),
            place=next((edit.place for edit in edits if edit.place), None),
        )
    _add_left_over_from_other_optimizers(window, set(weight_shapes(params)), all_owned)
    return window


def _is_one_factor(edits: list[Edit], window: AccumulationWindow) -> bool:
    """Tell whether these edits have multiplied all of a window's gradients by the same number."""
    filled = sum(not is_empty(gradient) for gradient in window.gradients.values())
    alike = all(edit.is_scalar and is_same_factor(edit.factor, edits[0].factor) for edit in edits)
    return alike and len(edits) >= filled


def _add_used_history(window: AccumulationWindow, history: GradientHistory, weights: set[Weight]) -> None:
    """Add a gradient that has seen no backward pass since this optimizer last stepped on it."""
    if history.edit:
        window.not_replayable |= weights
    elif history.passes and not is_empty(history.last_seen):
        window.left_over |= dict.fromkeys(weights, history.passes[-1].source_line)


def _add_fresh_history(window: AccumulationWindow, history: GradientHistory, weights: set[Weight]) -> None:
    for taped in history.passes:
        window.passes.setdefault(taped, set()).update(weights)
        scaler, divisor = history.unscalings.get(taped, (taped.scaler, 1.0))
        loss = taped.loss
        unscaling = Unscaling(taped.source_line, loss.scale, divisor, loss.partly_scaled, scaler is not taped.scaler)
        window.unscalings.setdefault(taped, {})[unscaling] = None
    if history.left_over_from:
        window.left_over |= dict.fromkeys(weights, history.left_over_from)
    if history.edit and not history.passes and is_empty(history.after_last_pass):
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
