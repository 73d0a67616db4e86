"""Follows each gradient from the backward passes that made it to the optimizer step that uses it.

The tracker keeps a copy of every `.grad`, and compares the two around each backward pass, unscaling, clipping and
step. A change during such a call is that call's doing. A change between two calls is the script's own: it cleared or
edited the gradient. So the tracker needs no list of the ways in which a script can do that.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch.amp import GradScaler

from halfcheck.record.loop import Clip, Edit
from halfcheck.script.probe.dataflow import Access
from halfcheck.script.probe.passes import TapedPass
from halfcheck.spec.objective import is_same_factor
from halfcheck.spec.precision import HALF, is_finite
from halfcheck.tensors.store import LazyTensor, TensorFile, load, parts
from halfcheck.tensors.values import inner, is_empty, local, norm, same, wide


@dataclass(eq=False, kw_only=True)
class GradientHistory:
    """What has happened to one tensor's gradient since it was last cleared, or last used by a step."""

    last_seen: LazyTensor | None = None
    """A copy of the gradient from the last comparison."""
    passes: list[TapedPass] = field(default_factory=list)
    """The backward passes that have added to the gradient."""
    after_last_pass: LazyTensor | None = None
    """A copy of the gradient from straight after the last of those passes."""
    not_from_passes: LazyTensor | None = None
    """Subtracting this from `after_last_pass` leaves the plain sum of the passes.

    It holds what was in the gradient before the first pass, and every change between two passes.
    """
    unscaled: bool = False
    """A scaler has unscaled the gradient."""
    unscaled_by: float = 1.0
    """The number that the scaler was measured to divide by."""
    unscalings: dict[TapedPass, tuple[GradScaler, float]] = field(default_factory=dict)
    """For each pass that a scaler has unscaled, that scaler and the scale that it had."""
    clips: list[Clip] = field(default_factory=list)
    access: Access = field(default_factory=Access)
    edit: Edit | None = None
    """How the script has changed the gradient by hand."""
    left_over_from: str | None = None
    """The line of an earlier backward pass whose gradient was used in a step, and then not cleared."""
    used_by: set[int] = field(default_factory=set)
    """The ids of the optimizers that have stepped on this gradient."""
    discarded: list[TapedPass] = field(default_factory=list)
    """The passes whose gradient was cleared before any step had used it."""

    @property
    def scale(self) -> float:
        """The loss scale of the passes that no scaler has unscaled yet."""
        return max((taped.loss.scale for taped in self.passes if taped not in self.unscalings), default=1.0)

    @property
    def has_unused_gradient(self) -> bool:
        """The gradient has come from a pass, from other ranks or from an edit, and no step has used it."""
        return bool(self.edit) or (not self.used_by and (bool(self.passes) or not is_empty(self.last_seen)))

    @property
    def is_finite(self) -> bool:
        return self.last_seen is None or all(map(is_finite, parts(self.last_seen)))

    def sum_of_passes(self, file: TensorFile) -> LazyTensor | None:
        """Return the gradient that the passes made, unscaled as the script did it, but not clipped or edited."""
        if self.after_last_pass is None or (self.not_from_passes is None and self.unscaled_by == 1):
            return self.after_last_pass
        return file.copy((wide(self.after_last_pass) - _or_zero(self.not_from_passes)) / self.unscaled_by)

    def note_unscaling(self, scaler: GradScaler, scale: float) -> None:
        self.unscaled = True
        for taped in self.passes:
            _, earlier = self.unscalings.get(taped, (scaler, 1.0))
            self.unscalings[taped] = scaler, earlier * scale

    def note_edit(self, edited: LazyTensor | None) -> None:
        """Record that the script has changed the gradient by hand."""
        norm_before = _norm_or_zero(self.last_seen)
        if self.edit and self.edit.after:
            # Choose `before` so that after / before is the product of both edits' factors. That leaves out any
            # unscaling or clipping between them.
            norm_before = norm_before / self.edit.factor if self.edit.before else 0.0
        self.edit = Edit(
            before=norm_before,
            after=_norm_or_zero(edited),
            scaled=not self.unscaled or (self.edit is not None and self.edit.scaled),
            is_scalar=_is_multiple(edited, self.last_seen) and (self.edit is None or self.edit.is_scalar),
            place=self.access.written_at,
        )
        self.last_seen = edited


class GradientTracker:
    """Keeps a `GradientHistory` for each tensor that an optimizer updates, unless an engine holds its gradient."""

    def __init__(self) -> None:
        self.histories: dict[torch.Tensor, GradientHistory] = {}
        self.half_weights_of: dict[torch.Tensor, list[torch.Tensor]] = {}
        """For each fp32 master that the script keeps by hand, the half weights in which its gradient arises."""
        self._returned: dict[torch.Tensor, tuple[TapedPass, LazyTensor]] = {}  # by the last `autograd.grad`
        self._before_hooks: dict[torch.Tensor, LazyTensor | None] = {}

    def record_script_changes(self, tensors: Iterable[torch.Tensor]) -> None:
        """Record what the script has done to the gradients of one optimizer's tensors since the last comparison."""
        file = TensorFile()
        histories = {tensor: self.histories.setdefault(tensor, GradientHistory()) for tensor in tensors}
        # Clearing does not show on a gradient that was zero, or of which this rank holds no part. Such a gradient
        # counts as cleared when all the others are.
        were_filled = [tensor for tensor, history in histories.items() if not is_empty(history.last_seen)]
        all_cleared = bool(were_filled) and all(is_empty(self._gradient(tensor)) for tensor in were_filled)
        for tensor, history in histories.items():
            gradient = self._gradient(tensor)
            changed = not same(gradient, history.last_seen)
            if (changed or all_cleared) and is_empty(gradient):
                if not history.used_by and history.passes and not history.is_finite:
                    history.passes[-1].overflowed = True
                discarded = [] if history.used_by else history.discarded + history.passes
                self.histories[tensor] = GradientHistory(last_seen=_copy(gradient, file), discarded=discarded)
            elif changed and not self._count_returned_gradient(tensor, gradient, file):
                history.note_edit(_copy(gradient, file))

    def before_pass(self) -> None:
        """Set aside whatever the gradients hold that the passes of the coming step did not make."""
        file = TensorFile()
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
                not_from_passes = _or_zero(start) - _or_zero(history.sum_of_passes(file))
                history.unscaled_by = 1.0  # an earlier unscaling does not touch the coming pass
                history.not_from_passes = (
                    file.copy(not_from_passes) if isinstance(not_from_passes, torch.Tensor) else None
                )

    def after_pass(self, taped: TapedPass, reached: Iterable[torch.Tensor]) -> None:
        for tensor in reached:
            history = self.histories.setdefault(tensor, GradientHistory())
            history.passes.append(taped)
            taped.accesses.append(history.access)
            for clip in history.clips:
                clip.of_partial_sum |= clip.kept < 1
        file = TensorFile()
        # All gradients are copied, since the exchange between ranks also fills those that this rank did not reach.
        for tensor, history in self.histories.items():
            history.last_seen = self._before_hooks.pop(tensor, None)
            if history.last_seen is None:
                history.last_seen = _copy(self._gradient(tensor), file)
            history.after_last_pass = history.last_seen

    def keep_before_hook(self, tensor: torch.Tensor) -> None:
        """Copy a gradient within the backward pass, since a hook is about to step on it and clear it."""
        self._before_hooks[tensor] = _copy(self._gradient(tensor), TensorFile())

    def after_autograd_grad(self, taped: TapedPass, results: Iterable[tuple[Any, torch.Tensor | None]]) -> None:
        """Remember the gradient that `autograd.grad` returned for each tensor, which may turn up in `.grad` later."""
        file = TensorFile()
        self._returned = {
            tensor: (taped, file.copy(local(gradient))) for tensor, gradient in results if gradient is not None
        }

    def after_unscaling(self, tensors: Iterable[torch.Tensor], scaler: GradScaler, scale: float) -> None:
        measured = {
            history: norm(before) / (norm(after) or math.nan) for history, before, after in self._take_changes()
        }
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
        clip.before_any_edit = any(not history.edit for history in changed)
        clip.scale = max((history.scale for history in changed), default=1.0)
        if norm_before := math.hypot(*(norm(before) for _, before, _ in changes)):
            clip.kept = math.hypot(*(norm(after) for _, _, after in changes)) / norm_before
        for history in dict.fromkeys(changed + pending):
            history.clips.append(clip)
        return bool(changed or pending)

    def after_step(self, optimizer_id: int, tensors: Iterable[torch.Tensor], has_just_ended: bool = True) -> None:
        file = TensorFile()
        for tensor in tensors:
            if history := self.histories.get(tensor):
                gradient = self._gradient(tensor)
                if has_just_ended and not same(
                    gradient, history.last_seen
                ):  # some optimizers compute in the gradient's memory
                    history.last_seen = _copy(gradient, file)
                history.used_by.add(optimizer_id)
                history.edit = None
                history.discarded = []

    def pair_masters(self, masters: Iterable[torch.Tensor], weights: list[Any]) -> None:
        """Match each master to the half weight that is its rounded value, or to several if it is a flat buffer."""
        half_weights = [weight for weight in weights if weight.dtype in HALF and weight.grad is not None]
        for master in masters:
            if master in self.half_weights_of:
                continue
            values = local(master)
            copies = [weight for weight in half_weights if same(values.to(weight.dtype), local(weight))]
            if copies:  # among equal ones, the gradient decides
                similarities = [_gradient_similarity(master.grad, weight.grad) for weight in copies]
                halves = [copies[similarities.index(max(similarities))]]
            else:
                halves = _laid_end_to_end(master, half_weights)
            if halves:
                self.half_weights_of[master] = halves
                self.histories.pop(master, None)

    def holders(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Return the tensors in whose `.grad` the backward passes leave this one's gradient."""
        return self.half_weights_of.get(tensor, [tensor])

    def _count_returned_gradient(self, tensor: torch.Tensor, gradient: torch.Tensor | None, file: TensorFile) -> bool:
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
            if earlier is None or not same(gradient, load(earlier) + load(returned)):
                return False
        history.passes.append(taped)
        history.last_seen = _copy(gradient, file)
        history.after_last_pass = history.last_seen
        return True

    def _gradient(self, tensor: torch.Tensor) -> torch.Tensor | None:
        gradients = [local(holder.grad) for holder in self.holders(tensor) if holder.grad is not None]
        if len(gradients) < len(self.holders(tensor)):
            return None
        return gradients[0] if len(gradients) == 1 else torch.cat([each.reshape(-1) for each in gradients])

    def _take_changes(self) -> Iterator[tuple[GradientHistory, LazyTensor, torch.Tensor]]:
        """Yield each history whose gradient has changed, with the old and the new gradient, and renew its copy."""
        file = TensorFile()
        for tensor, history in self.histories.items():
            before = history.last_seen
            after = self._gradient(tensor)
            if before is not None and after is not None and not same(before, after):
                history.last_seen = file.copy(after)
                yield history, before, after


def _is_multiple(new: LazyTensor | None, old: LazyTensor | None) -> bool:
    if new is None or old is None or new.shape != old.shape:
        return False
    return is_same_factor(inner(new, old) ** 2, inner(new, new) * inner(old, old))


def _laid_end_to_end(master: Any, weights: list[Any]) -> list[torch.Tensor]:
    """Return the weights whose values fill a flat master, in their order there, or none if some part is not theirs."""
    if master.dim() != 1:
        return []
    found: dict[torch.Tensor, None] = {}
    rest, gradient = local(master), local(master.grad)
    while rest.numel():
        unused = (weight for weight in weights if weight not in found)
        fitting = [x for x in unused if x.numel() and same(rest[: x.numel()].to(x.dtype), local(x).reshape(-1))]
        if not fitting:
            return []
        similarities = [_gradient_similarity(gradient[: weight.numel()], weight.grad) for weight in fitting]
        part = fitting[similarities.index(max(similarities))]
        found[part] = None
        rest, gradient = rest[part.numel() :], gradient[part.numel() :]
    return list(found)


def _gradient_similarity(one: Any, other: Any) -> float:
    return float(F.cosine_similarity(local(one).double().flatten(), local(other).double().flatten(), dim=0))


def _copy(gradient: torch.Tensor | None, file: TensorFile) -> LazyTensor | None:
    return None if gradient is None else file.copy(gradient)


def _or_zero(gradient: LazyTensor | None) -> torch.Tensor | float:
    return 0.0 if gradient is None else wide(gradient)


def _norm_or_zero(gradient: LazyTensor | None) -> float:
    return 0.0 if gradient is None else norm(gradient)
