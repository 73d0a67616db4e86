"""Runs one gradient through the script's own edits, unscaling and clipping again, under another loss scale.

No tape can follow a scale that has left through `.item()`, or a branch that depends on it. So in a provoked step, the
probe overwrites the result of each backward pass with the gradient of an earlier step, and the script's own code takes
it from there. The judge then compares the gradients that the optimizer has received.
"""

from dataclasses import dataclass, field

import torch

from halfcheck.record.scaling import Repetition
from halfcheck.script.probe.gradients import GradientTracker
from halfcheck.script.probe.sketches import GradientSketch
from halfcheck.spec.precision import is_finite
from halfcheck.tensors.store import LazyTensor, parts
from halfcheck.tensors.values import local, wide

Received = dict[torch.Tensor, GradientSketch]  # the gradient that an optimizer was given for each of its tensors


@dataclass
class RepeatedGradient:
    """The gradient of one natural step, as its last backward pass left it, and what has become of it in each run."""

    gradients: dict[torch.Tensor, LazyTensor]
    runs: list[tuple[float, Received]] = field(default_factory=list)
    """The loss scale of each run, and its result."""
    present_scale: float | None = None
    """The scale under which the gradient has been put in since the last step."""

    @classmethod
    def of_step(cls, tracker: GradientTracker, scale: float, received: Received) -> "RepeatedGradient | None":
        """Return None for gradients that cannot be repeated: those from no pass, not kept, in fp16 or not finite."""
        histories = {tensor: tracker.histories.get(tensor) for tensor in received}
        gradients = {tensor: each.copy_after_last_pass for tensor, each in histories.items() if each and each.passes}
        kept = {tensor: x for tensor, x in gradients.items() if x is not None and _can_be_rescaled(x)}
        return cls(kept, [(scale, received)]) if kept and len(kept) == len(gradients) else None

    def put_in(self, tracker: GradientTracker, scale: float) -> None:
        """Overwrite the gradients that a backward pass has just made under this scale."""
        first_scale, _ = self.runs[0]
        for tensor, kept in self.gradients.items():
            gradient = tracker.holders(tensor)[0].grad
            if gradient is not None and not gradient.is_sparse and local(gradient).shape == kept.shape:
                local(gradient).copy_(wide(kept) * (scale / first_scale))
                self.present_scale = scale

    def add_run(self, received: Received) -> Repetition | None:
        """Note what the optimizer has received, and return all runs so far. None if this step repeated nothing."""
        scale, self.present_scale = self.present_scale, None
        if scale is None or not received:
            return None
        self.runs.append((scale, received))
        results = [result for _, result in self.runs]
        products = [[_inner(one, other) for other in results] for one in results]
        return Repetition([scale for scale, _ in self.runs], products)


def _can_be_rescaled(gradient: LazyTensor) -> bool:
    return gradient.dtype != torch.float16 and all(map(is_finite, parts(gradient)))


def _inner(one: Received, other: Received) -> float:
    return sum(gradient.inner(other[tensor]) for tensor, gradient in one.items() if tensor in other)
