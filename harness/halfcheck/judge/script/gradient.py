"""The gradient check for a script: the suite's diagnosis, and the causes that only scripts have."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import torch

from halfcheck.errors import NoReference
from halfcheck.judge.gradient.comparison import Hypothesis
from halfcheck.judge.gradient.diagnosis import UNEXPLAINED, Diagnosis
from halfcheck.judge.script import objective
from halfcheck.judge.script.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.script.messages import ReplayRequest
from halfcheck.words import some

REENTRANT = (
    "Reentrant checkpointing gives a block no gradient unless one of its inputs needs one: "
    "pass use_reentrant=False, or make the block's input require a gradient"
)


def gradient_is_true(facts: Facts) -> Iterator[Finding]:
    # Plain PyTorch clips such a gradient to zero, since its norm is infinite.
    if facts.first.managed and facts.norm_overflows and not any(x.any() for x in facts.applied.values()):
        return
    for finding in _findings(facts, facts.diagnosis):
        if inconclusive := sorted(set().union(*(record.setup.inconclusive for record in facts.records))):
            raise NoReference(f"the gradient of step {facts.number} is not the replayed one, but {inconclusive[0]}")
        better = _broken_promise(facts, finding) or _missing(facts, finding) or _left_over(facts, finding)
        if not better and finding.signature == (UNEXPLAINED,):
            _require_a_faithful_tape(facts)
        yield better or replace(finding, message=finding.message + _circumstances(facts))


def _findings(facts: Facts, diagnosis: Diagnosis) -> list[Finding]:
    """Clipping hides a wrong factor from the gradient, but not from the norm that an engine reports."""
    reported = facts.first.reported_norm
    telling = reported is not None and facts.first.clips and not facts.unseen and not facts.norm_overflows
    return diagnosis.findings or (diagnosis.of_norm(reported or 0) if telling else [])


def _circumstances(facts: Facts) -> str:
    promise = facts.first.passes[-1].promise
    words = f", in the step at {facts.first.place}"
    words += "; every element is finite, but the norm overflows fp32" * facts.norm_overflows
    # An engine's own promise holds for the passes that the script starts itself.
    return f"{words}. {promise.hint}" if facts.first.managed and promise and promise.weight and promise.hint else words


def _broken_promise(facts: Facts, finding: Finding) -> Finding | None:
    """Return a finding if the gradient is just what the weights give that the framework really put on the losses."""
    given, due = objective.as_run(facts.records), facts.reference.weights
    promise = next((each.promise for each in facts.first.passes if each.promise), None)
    if not promise or not objective.differ(given, due):
        return None
    reference = replace(facts.reference, weights=given)
    if _findings(facts, facts.diagnose(reference, reference.run())):
        return None
    shown = [some(dict.fromkeys(f"{weight:.3g}" for rank in each for weight in rank), 4) for each in (given, due)]
    ratio = facts.diagnosis.comparison.applied.norm / (facts.diagnosis.comparison.true.norm or math.nan)
    ratio = ratio if facts.diagnosis.findings and not facts.first.managed else finding.ratio or math.nan
    message = (
        f"applied {ratio:.3g} of the true gradient: {promise.by} promises {objective.name(facts.records)}, but at "
        f"{facts.first.passes[0].place} it weighs each loss by {shown[0]} in place of {shown[1]}. {promise.hint}"
    )
    signature = ("wrong_mean",) if finding.signature in ((UNEXPLAINED,), ("wrong_norm",)) else finding.signature
    return replace(finding, signature=signature, message=message.strip(". "), ratio=ratio, parameter=None)


def _wrong(facts: Facts) -> list[str]:
    fit = facts.diagnosis.fit
    return list(compress(facts.diagnosis.comparison.names, fit.errors > fit.budgets))


def _missing(facts: Facts, finding: Finding) -> Finding | None:
    empty = [name for name in _wrong(facts) if not facts.applied.get(name, torch.zeros(1)).any()]
    if not empty or finding.signature not in ((UNEXPLAINED,), ("zero",)):
        return None
    last = facts.first.passes[-1]
    message = f"the loss depends on {some(empty)}, but the backward pass at {last.place} gives no gradient there"
    if last.reentrant:
        message += f". {REENTRANT}"
    elif facts.first.managed and not facts.applied:
        message += f". The step at {facts.first.place} bypasses the engine, which has the gradients: step that instead"
    return replace(finding, signature=("no_gradient",), message=message, parameter=empty[0])


def _left_over(facts: Facts, finding: Finding) -> Finding | None:
    """An engine clears gradients out of sight, so what is left over shows only by its direction."""
    comparison, true = facts.diagnosis.comparison, facts.true.gradients
    factor = Hypothesis(facts.case.scenario.clip_norm).factor(comparison.true.norm)
    budgets = dict(zip(comparison.names, facts.diagnosis.fit.budgets, strict=True))
    for name in (each for each in _wrong(facts) if each in facts.last_applied and each in facts.applied):
        extra, last = (facts.applied[name] - true.get(name, 0) * float(factor)).double(), facts.last_applied[name]
        share = (extra * last).sum() / last.double().square().sum()
        if share > 0 and (extra - share * last).norm() <= budgets[name] + comparison.floor * extra.norm():
            idle = "" if name in true else ", although this weight has no part in the loss"
            message = f"the step at {facts.first.place} applies {share:.3g} of the last step's gradient again{idle}"
            return replace(finding, signature=("left_over",), message=message, parameter=name)
    return None


def _require_a_faithful_tape(facts: Facts) -> None:
    for places in facts.ask([ReplayRequest("unfaithful")] * len(facts.records)):
        if places:
            raise NoReference(
                f"replaying the forward pass before {places[0]} gives another loss than the script had. Something "
                "changed a tensor out of autograd's sight, such as a write to .data or a collective in place"
            )
