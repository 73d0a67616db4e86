"""The gradient check: the optimizer applied the true gradient, and the framework reports its norm."""

from collections.abc import Iterator

from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding


def gradient_is_true(facts: Facts) -> Iterator[Finding]:
    yield from facts.diagnosis.findings


def reported_norm_is_true(facts: Facts) -> Iterator[Finding]:
    reported = facts.after.first.grad_norm
    if reported is not None and facts.case.scenario.clip_norm is not None:
        yield from facts.diagnosis.of_norm(reported)
