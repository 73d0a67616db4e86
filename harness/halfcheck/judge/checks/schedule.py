"""The checks on learning rates: they follow the schedule, and skipped steps count as promised."""

import math
from collections.abc import Iterator

import torch

from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.spec.precision import roundoff

# An optimizer may keep its learning rate in an fp32 tensor.
SAME_RATE = roundoff(torch.float32)


def has_scheduler(facts: Facts) -> bool:
    return bool(facts.expected.schedule and facts.expected.schedule.factors)


def rates_follow_the_schedule(facts: Facts) -> Iterator[Finding]:
    schedule = facts.expected.schedule
    assert schedule

    def fits(position: int, rates: list[float] | None) -> bool:
        pairs = zip(rates or [], schedule.rates_at(position), strict=True)
        return all(math.isclose(got, wanted, rel_tol=SAME_RATE) for got, wanted in pairs)

    observed = facts.first.schedule.next_rates
    steps = [(past.overflowed, past.first) for past in facts.earlier]
    if facts.number:
        steps.append((facts.overflowed, facts.first))
    position = due = 0
    signature = "wrong_lr"
    for overflowed, record in steps:
        rates = record.schedule.next_rates
        holds = overflowed and schedule.holds_on_skip
        advanced = position + (record.ranks if schedule.steps_per_rank else 1)
        due, other = (position, advanced) if holds else (advanced, position)
        # A scheduler that is one move off is followed from there, so that one fault does not show as several.
        if not fits(due, rates) and fits(other, rates):
            position = other
            signature = "advanced_on_skip" if holds else "not_advanced"
        else:
            position = due
            signature = "wrong_lr"
    if not fits(due, observed):
        message = f"the learning rates are {observed}, expected {schedule.rates_at(due)}"
        if signature == "advanced_on_skip":
            message += ": the scheduler advanced on a skipped step"
        yield facts.finding(signature, message)


def scheduler_holds_on_a_skip(facts: Facts) -> Iterator[Finding]:
    """A script's schedule is not known, but rates that move after an unreported skip show that it has advanced."""
    if not facts.earlier:
        return
    last = facts.earlier[-1].first
    unreported = last.update.skipped and last.update.reported_skipped is False
    if unreported and last.schedule.rates != facts.first.schedule.rates:
        message = f"step {last.number} was skipped, but the framework reported it as applied, so the scheduler advanced"
        yield facts.finding("advanced_on_skip", message)


def rates_keep_their_proportion(facts: Facts) -> Iterator[Finding]:
    rates, peaks = facts.first.schedule.rates, facts.first.schedule.peak_rates
    shares = [(rate or 0) / peak for rate, peak in zip(rates, peaks, strict=False) if peak]
    if not all(math.isclose(share, shares[0], rel_tol=SAME_RATE) for share in shares):
        message = f"the learning rates are {rates}, though the scheduler is to take the groups to {peaks}"
        yield facts.finding("wrong_lr", message)
