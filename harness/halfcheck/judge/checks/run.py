"""The check that a step is one which can be judged at all."""

from collections.abc import Iterator

from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding


def training_has_not_diverged(facts: Facts) -> Iterator[Finding]:
    if facts.overflowed or facts.has_injected_inf:
        return
    if facts.fp32.must_skip:
        message = "the gradient is not finite in fp32 either, and nothing skips such a step: the training diverges"
        yield facts.finding("diverged", message + facts.in_the_step)
