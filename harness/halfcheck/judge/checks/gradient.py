"""The gradient check: the optimizer applied the true gradient, and the framework reports its norm."""

from collections.abc import Iterator
from dataclasses import replace

from halfcheck.judge.facts import Facts
from halfcheck.judge.gradient.comparison import Hypothesis
from halfcheck.judge.gradient.diagnosis import UNEXPLAINED
from halfcheck.judge.verdict import Finding

IGNORED = ". The loss may ignore the count of targets that it is handed"


def gradient_is_true(facts: Facts) -> Iterator[Finding]:
    for finding in facts.diagnosis.findings:
        if finding.signature == (UNEXPLAINED,) or facts.window < facts.case.scenario.accumulation:
            if facts.other_weighting and not facts.other_weighting[0].signature:
                continue
            finding = _misweighted(facts, finding) or _misplaced(facts, finding) or _unclipped(facts, finding)
        summed = {"accumulation_summed", "ranks_summed"} & set(finding.signature)
        counted = summed and facts.case.policy.objective != "batches"
        yield replace(finding, message=finding.message + IGNORED) if counted else finding


def reported_norm_is_true(facts: Facts) -> Iterator[Finding]:
    reported = facts.after.first.grad_norm
    if reported is not None and facts.case.scenario.clip_norm is not None and not facts.norm_overflows:
        yield from facts.diagnosis.of_norm(reported)


def _misweighted(facts: Facts, finding: Finding) -> Finding | None:
    """Name the finding if the gradient is the true one of an objective that was not declared."""
    if not facts.other_weighting:
        return None
    other, rest = facts.other_weighting
    more = f"; against that, it {rest[0].message}" if rest else ""
    signature = (str(other.signature), *(rest[0].signature if rest else ()))
    return replace(finding, signature=signature, message=f"applied {other.words}{more}", stray=0.0)


def _misplaced(facts: Facts, finding: Finding) -> Finding | None:
    """Name the finding if all that is wrong are tensors without their gradient, or with one that they have not."""
    comparison, fit = facts.diagnosis.comparison, facts.diagnosis.fit
    wrong = fit.errors > fit.budgets
    if finding.signature != (UNEXPLAINED,) or not wrong.any():
        return None
    if not fit.sizes[wrong].any():
        message = "it had no part in the loss of this step, yet a gradient was applied to it"
        return replace(finding, signature=("left_over",), message=message)
    if comparison.fit(Hypothesis(facts.case.scenario.clip_norm, 1.0, 1.0 * ~wrong)).used <= 1:
        message = f"the loss depends on it, yet no gradient reached it; {wrong.sum()} of {len(wrong)} tensors got none"
        return replace(finding, signature=("no_gradient",), message=message)
    return None


def _unclipped(facts: Facts, finding: Finding) -> Finding:
    norm, limit = facts.diagnosis.comparison.applied.norm, facts.case.scenario.clip_norm
    if not (facts.norm_overflows and limit and norm > 2 * limit):
        return finding
    message = f"the norm of a finite gradient overflows fp32, and {norm:.3g} was applied under a limit of {limit:.3g}"
    return replace(finding, signature=("not_clipped",), message=message)
