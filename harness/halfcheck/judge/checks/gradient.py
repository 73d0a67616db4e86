"""The gradient check: the optimizer applied the true gradient, and the framework reports its norm."""

from collections.abc import Iterator
from dataclasses import replace

from halfcheck.judge.facts import Facts
from halfcheck.judge.gradient.comparison import Hypothesis
from halfcheck.judge.gradient.diagnosis import UNEXPLAINED
from halfcheck.judge.verdict import Finding
from halfcheck.spec.policy import Policy

OBJECTIVES = {
    "batches": "the mean of the micro-batches' means",
    "rank_tokens": "the mean over each rank's own targets",
    "tokens": "the mean over all targets of the step",
}
IGNORED = ". The loss may ignore the count of targets that it is handed"


def gradient_is_true(facts: Facts) -> Iterator[Finding]:
    for finding in facts.diagnosis.findings:
        if finding.signature == (UNEXPLAINED,) or facts.window < facts.case.scenario.accumulation:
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
    for policy, words in _other_objectives(facts):
        found = facts.diagnosis_under(policy).findings
        if not found or (UNEXPLAINED not in found[0].signature and policy.objective != facts.case.policy.objective):
            more = f"; against that, it {found[0].message}" if found else ""
            signature = ("wrong_mean", *(found[0].signature if found else ()))
            return replace(finding, signature=signature, message=f"applied {words}{more}", stray=0.0)
    return None


def _other_objectives(facts: Facts) -> Iterator[tuple[Policy, str]]:
    policy, window, full = facts.case.policy, facts.window, facts.case.scenario.accumulation
    if policy.objective != "batches":
        for other in ("batches", "rank_tokens") if policy.objective == "tokens" else ("batches",):
            yield replace(policy, objective=other), f"{OBJECTIVES[other]}, in place of {OBJECTIVES[policy.objective]}"
    elif window < full and policy.short_window == "mean":
        yield replace(policy, short_window="full"), f"a short window of {window} micro-batches divided by {full}"
    elif window < full:
        yield replace(policy, short_window="mean"), f"the mean of a short window, declared to be divided by {full}"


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
