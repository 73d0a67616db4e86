"""The update check: given the gradient that was applied, all else is what the fp32 optimizer gives."""

from collections.abc import Iterator

import torch

from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.trace.records import MASTER, MOMENTS


def nothing_has_moved(facts: Facts) -> Iterator[Finding]:
    """Before the first step, the masters are the workload's weights and the optimizer's state is zero."""
    step, weights = facts.after, facts.model.weights
    for name, value in step.tensors[MASTER].items():
        if not torch.equal(value.float(), weights[name].float()):
            off = (value.float() - weights[name]).abs().max().item()
            yield _finding(facts, "moved_at_start", name, f"before any step, its master is off by {off:.3g}")
    for name, count in step.first.counts.items():
        if count:
            yield _finding(facts, "counted_at_start", name, f"before any step, its step count is {count}")
    for kind, name, value in step.state():
        if kind in MOMENTS and value.any():
            yield _finding(facts, "moved_at_start", name, f"before any step, its {kind} is not zero")


def state_is_finite(facts: Facts) -> Iterator[Finding]:
    if facts.spoiled and not facts.found("skip"):
        kind, name = facts.spoiled
        yield _finding(facts, "not_finite", name, f"its {kind} is not finite after a healthy step")


def follows_the_optimizer(facts: Facts) -> Iterator[Finding]:
    for name, update in facts.updates.items():
        if update.count != update.expected_count:
            yield _finding(
                facts, "step_count", name, f"its step count is {update.count}, expected {update.expected_count}"
            )
        for kind, (error, allowed) in update.recovered.wrong.items():
            message = f"its {kind} is off by {error:.3g} from the fp32 optimizer's; rounding explains {allowed:.3g}"
            yield _finding(facts, "wrong_master" if kind == MASTER else "wrong_moment", name, message)
    for name, value in facts.after.tensors[MASTER].items():
        if name not in facts.model.trainable and not torch.equal(value.float(), facts.model.weights[name].float()):
            yield _finding(facts, "frozen_moved", name, "it is frozen, yet it changed")


def _finding(facts: Facts, signature: str, parameter: str, message: str) -> Finding:
    return Finding("update", (signature,), facts.number, message, 0, parameter)
