"""Follows each gradient from the backward passes that made it to the optimizer step that uses it.

The tracker keeps a sketch of every `.grad`, and compares the two around each backward pass, unscaling, clipping and
step. A change during such a call is that call's doing. A change between two calls is the script's own: it cleared or
edited the gradient. So the tracker needs no list of the ways in which a script can do that.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import accumulate
from typing import Any

import torch
from torch.amp import GradScaler

from halfcheck.record.loop import Clip
from halfcheck.script.framework import Shard
from halfcheck.script.probe.hand_masters import half_weights_behind
from halfcheck.script.probe.history import GradientHistory
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.sketches import GradientSketch, is_empty, same
from halfcheck.spec.precision import HALF
from halfcheck.tensors.store import LazyTensor, TensorFile, is_large
from halfcheck.tensors.values import is_laid_out_otherwise, local_gradient

Look = tuple[GradientSketch | None, LazyTensor | None]  # a gradient's sketch and, if it may be needed, its copy


class GradientTracker:
    """Keeps a `GradientHistory` for each tensor that an optimizer updates, unless an engine holds its gradient."""

    def __init__(self, shards_of: Callable[[torch.Tensor], list[Shard]]) -> None:
        self._shards_of = shards_of
        self.keeps_large_copies = False
        """The loss scale may change what the script does to its gradients, so that one has to be repeated."""
        self.histories: dict[torch.Tensor, GradientHistory] = {}
        self.half_weights_of: dict[torch.Tensor, list[torch.Tensor]] = {}
        """For each fp32 master that the script keeps by hand, the half weights in which its gradient arises."""
        self._returned: dict[torch.Tensor, tuple[TapedPass, GradientSketch]] = {}  # by the last `autograd.grad`
        self._before_hooks: dict[torch.Tensor, Look] = {}

    def record_script_changes(self, tensors: Iterable[torch.Tensor]) -> None:
        """Record what the script has done to the gradients of one optimizer's tensors since the last comparison."""
        histories = {tensor: self.histories.setdefault(tensor, GradientHistory()) for tensor in tensors}
        gradients = {tensor: self._sketch(tensor) for tensor in histories}
        # Clearing does not show on a gradient that was zero, or of which this rank holds no part. Such a gradient
        # counts as cleared when all the others are.
        were_filled = [tensor for tensor, history in histories.items() if not is_empty(history.last_seen)]
        all_cleared = bool(were_filled) and all(is_empty(gradients[tensor]) for tensor in were_filled)
        for tensor, history in histories.items():
            gradient = gradients[tensor]
            changed = not same(gradient, history.last_seen)
            if (changed or all_cleared) and is_empty(gradient):
                if not history.used_by and history.passes and not history.is_finite:
                    history.passes[-1].overflowed = True
                discarded = [] if history.used_by else history.discarded + history.passes
                self.histories[tensor] = GradientHistory(last_seen=gradient, discarded=discarded)
            elif changed and not self._count_returned_gradient(tensor, gradient):
                history.note_edit(gradient)

    def before_pass(self) -> None:
        """Set aside whatever the gradients hold that the passes of the coming step did not make."""
        for tensor, history in self.histories.items():
            start = None if is_empty(history.last_seen) else history.last_seen
            if history.used_by:  # this is the first pass after a step
                renewed = GradientHistory(last_seen=history.last_seen, not_from_passes=start, edit=history.edit)
                # A script that scales down the last step's gradient means to keep some of it.
                if start is not None and not history.edit:
                    renewed.left_over_from = (
                        history.passes[-1].source_line if history.passes else history.left_over_from
                    )
                self.histories[tensor] = renewed
            elif not same(history.last_seen, history.after_last_pass):
                history.set_aside_changes()

    def after_pass(self, taped: TapedPass, reached: Iterable[torch.Tensor]) -> None:
        for tensor in reached:
            history = self.histories.setdefault(tensor, GradientHistory())
            history.passes.append(taped)
            taped.accesses.append(history.access)
            for clip in history.clips:
                clip.of_partial_sum |= clip.kept < 1
        file = TensorFile()
        # All gradients are sketched, since the exchange between ranks also fills those that this rank did not reach.
        for tensor, history in self.histories.items():
            if seen := self._before_hooks.pop(tensor, None):
                history.last_seen, history.copy_after_last_pass = seen
            else:
                history.last_seen, history.copy_after_last_pass = self._look(
                    tensor, self._gradient(tensor), taped.loss.scale, file
                )
            history.after_last_pass = history.last_seen

    def keep_before_hook(self, tensor: torch.Tensor, gradient: torch.Tensor, scale: float) -> None:
        """Keep a gradient as the running pass has left it, before the first hook changed it."""
        if tensor in self.histories and tensor not in self._before_hooks:
            self._before_hooks[tensor] = self._look(tensor, gradient, scale, TensorFile())

    def after_pass_for_hand_update(self, taped: TapedPass, results: Iterable[tuple[Any, torch.Tensor | None]]) -> None:
        """Take what `autograd.grad` has returned for the gradients of a script that has no optimizer."""
        for tensor, gradient in results:
            if gradient is not None and torch.is_tensor(tensor):
                self.histories[tensor] = GradientHistory(
                    last_seen=self._sketch(tensor),
                    passes=[taped],
                    after_last_pass=self.sketch_of(tensor, local_gradient(tensor, gradient)),
                )

    def after_autograd_grad(self, taped: TapedPass, results: Iterable[tuple[Any, torch.Tensor | None]]) -> None:
        """Remember the gradient that `autograd.grad` returned for each tensor, which may turn up in `.grad` later."""
        self._returned = {
            tensor: (taped, self.sketch_of(tensor, local_gradient(tensor, gradient)))
            for tensor, gradient in results
            if gradient is not None and tensor in self.histories
        }

    def after_unscaling(self, tensors: Iterable[torch.Tensor], scaler: GradScaler, scale: float) -> None:
        measured = {history: before.norm / (after.norm or math.nan) for history, before, after in self._take_changes()}
        for tensor in tensors:
            # For a master that is kept by hand, the history is that of the half weight, which stays scaled.
            if tensor in self.histories and tensor not in self.half_weights_of:
                history = self.histories[tensor]
                # A gradient that has been cut to zero, or is not finite, does not show its divisor.
                divisor = measured.get(history, math.nan if is_empty(history.last_seen) else 1.0)
                history.unscaled_by *= divisor if 0 < divisor < math.inf else scale
                history.note_unscaling(scaler, scale)

    def after_clipping(self, clip: Clip, given: Collection[torch.Tensor] | None) -> bool:
        """Add a clip to the histories, and return whether it was given a gradient that a step had yet to use.

        `given` is None if the call does not say which tensors it clips.
        """
        pending = [
            history
            for tensor, history in self.histories.items()
            if history.has_unused_gradient and (given is None or tensor in given)
        ]
        changes = [change for change in self._take_changes() if change[0].has_unused_gradient]
        changed = [history for history, _, _ in changes]
        for history, before, after in changes:
            history.clipped_by *= math.nan if clip.by_value else after.norm / (before.norm or math.nan)
        clip.before_any_edit = any(not history.edit for history in changed)
        clip.scale = max((history.scale for history in changed), default=1.0)
        if norm_before := math.hypot(*(before.norm for _, before, _ in changes)):
            clip.kept = math.hypot(*(after.norm for _, _, after in changes)) / norm_before
        for history in dict.fromkeys(changed + pending):
            history.clips.append(clip)
        return bool(changed or pending)

    def after_step(self, optimizer_id: int, tensors: Iterable[torch.Tensor], has_just_ended: bool = True) -> None:
        for tensor in tensors:
            if history := self.histories.get(tensor):
                if has_just_ended:  # some optimizers compute in the gradient's memory
                    history.last_seen = self._sketch(tensor)
                history.used_by.add(optimizer_id)
                history.edit = None
                history.discarded = []

    def pair_masters(self, masters: Iterable[torch.Tensor], weights: list[Any]) -> None:
        """Match each master to the half weight that is its rounded value, or to several if it is a flat buffer."""
        half_weights = [weight for weight in weights if weight.dtype in HALF and weight.grad is not None]
        for master in masters:
            if master not in self.half_weights_of and (halves := half_weights_behind(master, half_weights)):
                self.half_weights_of[master] = halves
                self.histories.pop(master, None)

    def holders(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Return the tensors in whose `.grad` the backward passes leave this one's gradient."""
        return self.half_weights_of.get(tensor, [tensor])

    def shards(self, tensor: torch.Tensor) -> list[Shard]:
        """Return the shards of weights that lie in a tensor, and so in its gradient."""
        holders = self.holders(tensor)
        if len(holders) == 1:
            return self._shards_of(holders[0])
        offsets = accumulate((holder.numel() for holder in holders), initial=0)
        return [Shard.whole(holder, holder.shape, offset) for holder, offset in zip(holders, offsets, strict=False)]

    def sketch_of(self, tensor: torch.Tensor, gradient: torch.Tensor) -> GradientSketch:
        return GradientSketch.of(gradient, self.shards(tensor))

    def pending_passes(self, optimizer_id: int, tensors: Iterable[torch.Tensor]) -> Iterator[TapedPass]:
        """Yield the passes that this optimizer's next step may be asked about."""
        for tensor in tensors:
            if (history := self.histories.get(tensor)) and optimizer_id not in history.used_by:
                yield from history.passes + history.discarded
            if tensor in self._returned:
                yield self._returned[tensor][0]

    def _look(self, tensor: torch.Tensor, gradient: torch.Tensor | None, scale: float, file: TensorFile) -> Look:
        if gradient is None:
            return None, None
        is_wanted = scale != 1 and (self.keeps_large_copies or not is_large(gradient.nbytes))
        is_wanted &= not is_laid_out_otherwise(tensor, tensor.grad)  # it could not be put back
        return self.sketch_of(tensor, gradient), file.copy(gradient) if is_wanted else None

    def _sketch(self, tensor: torch.Tensor) -> GradientSketch | None:
        gradient = self._gradient(tensor)
        return None if gradient is None else self.sketch_of(tensor, gradient)

    def _count_returned_gradient(self, tensor: torch.Tensor, gradient: GradientSketch | None) -> bool:
        """If the script has stored or added what `autograd.grad` returned, count that as a pass and return True."""
        if tensor not in self._returned:
            return False
        taped, returned = self._returned.pop(tensor)
        history = self.histories[tensor]
        if same(gradient, returned):
            history = GradientHistory(discarded=[] if history.used_by else history.discarded + history.passes)
            self.histories[tensor] = history
        else:
            is_sum_of_passes = not history.used_by and not history.edit
            earlier = history.last_seen if is_sum_of_passes else None
            if not (earlier and gradient and gradient.is_sum_of(earlier, returned)):
                return False
        history.passes.append(taped)
        history.last_seen = gradient
        history.after_last_pass = history.last_seen
        _, history.copy_after_last_pass = self._look(tensor, self._gradient(tensor), taped.loss.scale, TensorFile())
        return True

    def _gradient(self, tensor: torch.Tensor) -> torch.Tensor | None:
        gradients = [local_gradient(holder) for holder in self.holders(tensor) if holder.grad is not None]
        if len(gradients) < len(self.holders(tensor)):
            return None
        return gradients[0] if len(gradients) == 1 else torch.cat([each.reshape(-1) for each in gradients])

    def _take_changes(self) -> Iterator[tuple[GradientHistory, GradientSketch, GradientSketch]]:
        """Yield each history whose gradient has changed, with the old and the new gradient, and renew its sketch."""
        for tensor, history in self.histories.items():
            before = history.last_seen
            after = self._sketch(tensor)
            if before is not None and after is not None and not same(before, after):
                history.last_seen = after
                yield history, before, after
