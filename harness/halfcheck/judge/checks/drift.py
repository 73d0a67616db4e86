"""The check that a free-running loss curve stays within the band of noisy fp32 runs."""

from collections.abc import Iterator

from halfcheck.judge import drift
from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding


def can_be_measured(facts: Facts) -> bool:
    """Where single steps were already wrong, the curve has nothing more to tell."""
    return facts.expected.loss_curves is not None and not facts.earlier_findings


def loss_stays_in_the_band(facts: Facts) -> Iterator[Finding]:
    assert facts.expected.loss_curves
    measured = drift.measure(facts.expected.loss_curves, facts.steps)
    if not measured.error <= measured.band:
        yield facts.finding("drifted", str(measured), step=None)
