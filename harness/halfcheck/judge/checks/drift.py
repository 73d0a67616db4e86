"""The drift check: a free-running loss curve stays within the band of noisy fp32 runs."""

from collections.abc import Iterator

from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding


def loss_stays_in_the_band(facts: Facts) -> Iterator[Finding]:
    if not facts.drift.error <= facts.drift.band:
        yield Finding("drift", ("drifted",), None, str(facts.drift))
