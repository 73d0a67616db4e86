"""The schedule check: learning rates follow the scenario, and skipped steps count as declared."""

import math
from collections.abc import Iterator

import torch

from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.spec.precision import roundoff


def rates_follow_the_schedule(facts: Facts) -> Iterator[Finding]:
    policy, scenario = facts.case.policy, facts.case.scenario
    base = [settings.lr for settings, _ in facts.groups]
    stride = facts.case.ranks if policy.scheduler_per_rank else 1

    def rates(position: int) -> list[float]:
        return [lr * scenario.lr_factor(position) for lr in base]

    def fits(position: int, observed: list[float]) -> bool:
        # An optimizer may keep its learning rate in an fp32 tensor.
        pairs = zip(observed, rates(position), strict=True)
        return all(math.isclose(got, wanted, rel_tol=roundoff(torch.float32)) for got, wanted in pairs)

    steps = [(past.skipped, past.lrs) for past in facts.history[1:]]
    observed = facts.after.first.lrs
    position, due, name = 0, 0, "wrong_lr"
    for skipped, lrs in [*steps, (facts.skipped, observed)] if facts.number else ():
        holds = skipped and policy.scheduler_on_skip == "holds"
        due, other = (position, position + stride) if holds else (position + stride, position)
        # A scheduler that is one move off is followed from there, so that one fault does not show as several.
        slipped = not fits(due, lrs) and fits(other, lrs)
        position = other if slipped else due
        name = "wrong_lr" if not slipped else "advanced_on_skip" if holds else "not_advanced"
    if not fits(due, observed):
        why = ": the scheduler advanced on a skipped step" if name == "advanced_on_skip" else ""
        message = f"the learning rates are {observed}, expected {rates(due)}{why}"
        yield Finding("schedule", (name,), facts.number, message)
