"""What has happened to one tensor's gradient on its way from the backward passes to the optimizer."""

from dataclasses import dataclass, field

from torch.amp import GradScaler

from halfcheck.record.loop import Clip, Edit
from halfcheck.script.probe.dataflow import Access
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.sketches import GradientSketch, is_empty
from halfcheck.spec.objective import is_same_factor
from halfcheck.tensors.store import LazyTensor


@dataclass(eq=False, kw_only=True)
class GradientHistory:
    """What has happened to one tensor's gradient since it was last cleared, or last used by a step."""

    last_seen: GradientSketch | None = None
    """The gradient at the last comparison."""
    passes: list[TapedPass] = field(default_factory=list)
    """The backward passes that have added to the gradient."""
    after_last_pass: GradientSketch | None = None
    """The gradient from straight after the last of those passes."""
    copy_after_last_pass: LazyTensor | None = None
    """All of that gradient, if it holds a loss scale and may have to be repeated under another."""
    not_from_passes: GradientSketch | None = None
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
    clipped_by: float = 1.0
    """The factor that those clips have put on the gradient. It is NaN after a clip by value."""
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
        return self.last_seen is None or self.last_seen.is_finite

    def sum_of_passes(self) -> GradientSketch | None:
        """Return the gradient that the passes made, unscaled as the script did it, but not clipped or edited."""
        if self.after_last_pass is None:
            return None
        return self.after_last_pass.plus(self.not_from_passes, -1).times(1 / self.unscaled_by)

    def set_aside_changes(self) -> None:
        """Before a further pass, keep whatever has changed since the last one out of the sum of the passes."""
        from_passes = self.sum_of_passes()
        if self.last_seen and not is_empty(self.last_seen):
            self.not_from_passes = self.last_seen.plus(from_passes, -1)
        else:
            self.not_from_passes = from_passes and from_passes.times(-1)
        self.unscaled_by = 1.0  # an earlier unscaling does not touch the coming pass

    def note_unscaling(self, scaler: GradScaler, scale: float) -> None:
        self.unscaled = True
        for taped in self.passes:
            _, earlier = self.unscalings.get(taped, (scaler, 1.0))
            self.unscalings[taped] = scaler, earlier * scale

    def note_edit(self, edited: GradientSketch | None) -> None:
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


def _is_multiple(new: GradientSketch | None, old: GradientSketch | None) -> bool:
    if new is None or old is None or not new.is_laid_out_like(old):
        return False
    return is_same_factor(new.inner(old) ** 2, new.inner(new) * old.inner(old))


def _norm_or_zero(gradient: GradientSketch | None) -> float:
    return gradient.norm if gradient else 0.0
