"""Has a clone of a few of an optimizer's tensors resumed from a `state_dict`, once for each optimizer."""

from collections.abc import Callable
from typing import Any

from torch.optim import SGD, Adam, AdamW, Optimizer

from halfcheck.optimizers.properties import Experiments
from halfcheck.optimizers.resuming import ResumeTrial, try_resuming
from halfcheck.script.probe.optimizers import TrackedOptimizer
from halfcheck.script.probe.state_digests import inner_optimizers
from halfcheck.script.probe.update_trials import can_be_tried
from halfcheck.script.probe.updates import TensorInputs
from halfcheck.tensors.values import local

MOST_ELEMENTS = 2**20  # of the tensors that a clone holds, unless its first matrix takes it beyond that
RESUMED_BY_THE_SUITE = (SGD, Adam, AdamW)


def if_due(
    tracked: TrackedOptimizer, optimizer: Optimizer, step: Callable[..., Any], inputs: list[TensorInputs]
) -> ResumeTrial | None:
    """Run the experiment just before the first step that can move a weight. A wrapper leaves it to what it wraps."""
    if tracked.has_tried_resuming or type(optimizer) in RESUMED_BY_THE_SUITE or inner_optimizers(optimizer):
        return None
    if not can_be_tried(inputs):
        return None
    tracked.has_tried_resuming = True
    try:
        return try_resuming(Experiments(optimizer, step, {x.master: x.whole_gradient() for x in _sample(inputs)}))
    except Exception:  # the optimizer is the script's own, and may need a closure, other ranks or all of its tensors
        return ResumeTrial()


def _sample(inputs: list[TensorInputs]) -> list[TensorInputs]:
    """Return one tensor of each group and shape, from the smallest, since what state there is often goes by those."""
    kinds: dict[tuple[object, ...], TensorInputs] = {}
    for given in inputs:
        kind = (id(given.group), given.master.shape, given.master.dtype)
        if kind not in kinds and can_be_tried([given]):
            kinds[kind] = given
    chosen: list[TensorInputs] = []
    elements, has_matrix = 0, False
    for given in sorted(kinds.values(), key=lambda given: local(given.master).numel()):
        elements += local(given.master).numel()
        if elements > MOST_ELEMENTS and has_matrix:
            break
        chosen.append(given)
        has_matrix = has_matrix or given.master.dim() > 1 or local(given.master).numel() > MOST_ELEMENTS
    return chosen
