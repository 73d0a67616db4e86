"""Finds the cross-entropy on a tape: how many targets it has, and whether the model adds other terms to it."""

from dataclasses import replace

import torch

from halfcheck.tape.tape import Operator, Tape

LOSSES_OVER_TARGETS = (torch.ops.aten.nll_loss_forward.default, torch.ops.aten.nll_loss2d_forward.default)
SUMS = (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor)


def targets(tape: Tape) -> int:
    """Return the number of targets that a pass's last cross-entropy does not ignore, or 1 if it has none."""
    if not (last := _last_cross_entropy(tape)):
        return 1
    _, labels, _, _, ignored = last.args
    return max(1, int((labels != ignored).sum()))


def rows(tape: Tape) -> int:
    """Return the number of sequences whose logits go into a pass's last cross-entropy, or 0 if there are none."""
    if not (last := _last_cross_entropy(tape)):
        return 0
    earlier = tape.operators[: tape.operators.index(last)]
    shapes = (value.shape for operator in reversed(earlier) for value in operator.inputs)
    return next((shape[0] for shape in shapes if len(shape) == 3), 0)


def has_added_terms(tape: Tape) -> bool:
    """Tell whether the model adds something to its cross-entropy, such as a router's balancing loss."""
    if not (last := _last_cross_entropy(tape)):
        return False
    later = tape.operators[tape.operators.index(last) :]
    return any(each.function in SUMS and len(each.inputs) == 2 for each in later)


def weighted(tape: Tape, factor: float) -> Tape:
    """Return a tape on which the gradient of the cross-entropy, and of no other term, is multiplied by a factor."""
    last = _last_cross_entropy(tape)
    if not last or not (mean := last.outputs[0]):
        return tape
    hooks = [*tape.hooks.get(mean, ()), lambda gradient: gradient * factor]
    return replace(tape, hooks=tape.hooks | {mean: hooks})


def _last_cross_entropy(tape: Tape) -> Operator | None:
    return next((each for each in reversed(tape.operators) if each.function in LOSSES_OVER_TARGETS), None)
