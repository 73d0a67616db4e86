"""How much each micro-batch counts in a step, under the objective that a strategy declares."""

from dataclasses import replace

import torch

from halfcheck.spec.case import Case
from halfcheck.spec.policy import Policy
from halfcheck.tape.tape import Operator, Tape

LOSSES_OVER_TARGETS = (torch.ops.aten.nll_loss_forward.default, torch.ops.aten.nll_loss2d_forward.default)
SUMS = (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor)
Tapes = list[list[Tape]]  # by rank and micro-batch


def shares(tapes: Tapes, case: Case, policy: Policy) -> list[list[float]]:
    """Return the factor on each loss within its rank. The ranks are then averaged."""
    if policy.objective == "batches":
        count = case.scenario.accumulation if policy.short_window == "full" else len(tapes[0])
        return [[1 / count] * len(own) for own in tapes]
    counts = [[targets(tape) for tape in own] for own in tapes]
    mean = sum(map(sum, counts)) / len(counts)
    return [[count / (mean if policy.objective == "tokens" else sum(own)) for count in own] for own in counts]


def with_added_terms(tapes: Tapes, case: Case, policy: Policy, how: str) -> tuple[Tapes, list[list[float]]]:
    """Return tapes and shares under which only the cross-entropy counts by its targets.

    Whatever the model adds to it, such as a router's balancing loss, is then "averaged" or "summed" over the passes.
    """
    ranks = case.ranks if policy.objective == "tokens" else 1
    factor = 1 / len(tapes[0]) if how == "averaged" else ranks
    pairs = zip(tapes, shares(tapes, case, policy), strict=True)
    weighted = [[_weighted(tape, share / factor) for tape, share in zip(*pair, strict=True)] for pair in pairs]
    return weighted, [[factor] * len(own) for own in tapes]


def _weighted(tape: Tape, factor: float) -> Tape:
    mean = (last := _last_cross_entropy(tape)) and last.outputs[0]
    hooks = {mean: [*tape.hooks.get(mean, ()), lambda gradient: gradient * factor]} if mean else {}
    return replace(tape, hooks=tape.hooks | hooks)


def has_added_terms(tape: Tape) -> bool:
    last = _last_cross_entropy(tape)
    later = tape.operators[tape.operators.index(last) :] if last else ()
    return any(each.function in SUMS and len(each.inputs) == 2 for each in later)


def targets(tape: Tape) -> int:
    """Return the number of targets that a pass's last cross-entropy does not ignore, or 1 if it has none."""
    if not (last := _last_cross_entropy(tape)):
        return 1
    _, labels, _, _, ignored = last.args
    return max(1, int((labels != ignored).sum()))


def _last_cross_entropy(tape: Tape) -> Operator | None:
    return next((each for each in reversed(tape.operators) if each.function in LOSSES_OVER_TARGETS), None)
