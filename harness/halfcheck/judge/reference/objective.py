"""How much each micro-batch counts in a step, under the objective that a strategy declares."""

import torch

from halfcheck.spec.case import Case
from halfcheck.spec.policy import Policy
from halfcheck.trace.tape import Tape

LOSSES_OVER_TARGETS = (torch.ops.aten.nll_loss_forward.default, torch.ops.aten.nll_loss2d_forward.default)


def shares(tapes: list[list[Tape]], case: Case, policy: Policy) -> list[list[float]]:
    """Return the factor on each loss within its rank. The ranks are then averaged."""
    if policy.objective == "batches":
        count = case.scenario.accumulation if policy.short_window == "full" else len(tapes[0])
        return [[1 / count] * len(own) for own in tapes]
    counts = [[targets(tape) for tape in own] for own in tapes]
    mean = sum(map(sum, counts)) / len(counts)
    return [[count / (mean if policy.objective == "tokens" else sum(own)) for count in own] for own in counts]


def targets(tape: Tape) -> int:
    """Return the number of targets that a pass's last cross-entropy does not ignore, or 1 if it has none."""
    for operator in reversed(tape.operators):
        if operator.function in LOSSES_OVER_TARGETS:
            _, labels, _, _, ignored = operator.args
            return max(1, int((labels != ignored).sum()))
    return 1
