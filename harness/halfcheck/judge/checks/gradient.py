"""The gradient check: the optimizer applied the true gradient, and the framework reports its norm.

The diagnosis names wrong factors. The functions here look for causes that are no such factor.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import numpy as np

from halfcheck.errors import NoReference
from halfcheck.judge import objective
from halfcheck.judge.facts import Facts
from halfcheck.judge.gradient import across_ranks
from halfcheck.judge.gradient.comparison import Hypothesis
from halfcheck.judge.gradient.diagnosis import UNEXPLAINED
from halfcheck.judge.verdict import Finding
from halfcheck.replay.differences import SMALLEST_ERROR
from halfcheck.words import some

SIGNATURES = [
    *("growth", "growth_in_part", "backoff", "unscaled_loss", "not_unscaled", "clipped_while_scaled", "not_clipped"),
    *("accumulation_twice", "accumulation_summed", "accumulation_lost", "ranks_twice", "ranks_summed", "sign"),
    *("zero", "wrong_norm", "left_over", "no_gradient", "wrong_mean", "added_term_summed", UNEXPLAINED),
    *("recomputed", "miscompiled", *across_ranks.SIGNATURES),
]
MAY_BE_ACROSS_RANKS = {UNEXPLAINED, "ranks_twice", "ranks_summed", "accumulation_twice", "accumulation_summed"}
COUNT_IGNORED = "The loss may ignore the count of targets that it is handed"
SAME_AGAIN = "Whatever the block reads, such as hooks, caches and flags, has to be the same in the backward pass"
# What was seen of a checkpointed block, and the fix.
RECOMPUTED = {
    "no_input_needs_gradient": (
        "is reentrant, and none of its inputs needs a gradient",
        "Pass use_reentrant=False, or make the block's input require a gradient",
    ),
    "other_draws": (
        "draws other random numbers when it runs again",
        "Pass preserve_rng_state=True, and draw only from torch's global generator",
    ),
    "other_weights": ("does not read those weights when it runs again", SAME_AGAIN),
    "other_result": ("computes something else when it runs again", SAME_AGAIN),
}


def the_gradient_is_true(facts: Facts) -> Iterator[Finding]:
    if not facts.has_gradient:
        return
    _set_doubted_weights_aside(facts)
    if not facts.has_gradient:
        return
    analysis = facts.gradient
    for finding in analysis.findings_of(analysis.diagnosis):
        if _may_be_misweighted(facts, finding) and analysis.other_weighting:
            if analysis.other_weighting[0].signature:  # or else that weighting keeps the promise too
                yield _with_circumstances(facts, _misweighted(facts, finding))
            continue
        explained = _broken_promise(facts, finding) or _recomputed(facts, finding)
        explained = explained or _miscompiled(facts, finding) or _missing(facts, finding) or _left_over(facts, finding)
        explained = explained or _across_ranks(facts, finding)
        if not explained and finding.signature == (UNEXPLAINED,):
            _require_a_faithful_tape(facts)
            finding = _applied_while_idle(facts, finding) or _unclipped(facts, finding) or _located(facts, finding)
        yield explained or _with_circumstances(facts, finding)


def _set_doubted_weights_aside(facts: Facts) -> None:
    """If the gradient is not the replayed one, judge only the weights that nothing may have changed by right."""
    doubts = [doubt for record in facts.records if record.loop for doubt in record.loop.doubts.items()]
    if not (doubts and facts.gradient.findings_of(facts.gradient.diagnosis)):
        return
    wrong = set(facts.gradient.diagnosis.wrong_weights)
    touching = [
        (reason, weights) for reason, weights in doubts if (not wrong or wrong & weights) and weights - facts.doubted
    ]
    for reason, weights in touching:
        facts.gaps.append(f"the gradient of {some(sorted(weights))}: it differs from the replayed one, but {reason}")
    if touching:
        facts.set_aside(set().union(*(weights for _, weights in touching)))


def _require_a_faithful_tape(facts: Facts) -> None:
    if places := facts.fp32.reference.unfaithful():
        raise NoReference(
            f"replaying the forward pass before {places[0]} gives another loss than the script had. Something "
            "changed a tensor out of autograd's sight, such as a write to .data or a collective in place"
        )


def _with_circumstances(facts: Facts, finding: Finding) -> Finding:
    """Add the step's place, and the likely cause where a promise knows of one."""
    promise, loop = facts.first.passes[-1].promise, facts.first.loop
    message, tags = finding.message + facts.in_the_step, facts.tags + finding.tags
    if loop and facts.fp32.norm_overflows:
        message += "; every element is finite, but the norm overflows fp32"
    summed = {"accumulation_summed", "ranks_summed"} & set(finding.signature)
    if promise and promise.over_tokens and summed and not loop:
        message += f". {COUNT_IGNORED}"
    # An engine's own promise holds for the passes that the script starts itself.
    if promise and promise.weight and promise.hint and loop and loop.has_engine:
        message += f". {promise.hint}"
        tags += promise.tags
    return replace(finding, message=message, tags=tags)


def _may_be_misweighted(facts: Facts, finding: Finding) -> bool:
    """In a short window, a wrong divisor can look like a factor that has another name."""
    short = facts.expected.micro_batches < facts.expected.full_window
    return finding in facts.gradient.diagnosis.findings and (short or finding.signature == (UNEXPLAINED,))


def _misweighted(facts: Facts, finding: Finding) -> Finding:
    """Name the objective whose true gradient was applied in place of the promised one."""
    assert facts.gradient.other_weighting
    weighting, rest = facts.gradient.other_weighting
    signature, message = [str(weighting.signature)], f"applied {weighting.message}"
    if rest:
        signature += rest[0].signature
        message += f"; against that, it {rest[0].message}"
    return replace(finding, signature=tuple(signature), message=message, stray=0.0, tags=weighting.tags)


def _broken_promise(facts: Facts, finding: Finding) -> Finding | None:
    """Name the finding if the gradient is just what the factors give that a framework really put on the losses."""
    promise = next((each.promise for each in facts.first.passes if each.promise), None)
    if not (promise and facts.first.loop):
        return None
    analysis, given, due = facts.gradient, objective.as_run(facts.records), facts.expected.loss_weights
    if not objective.differ(given, due):
        return None
    if analysis.findings_of(analysis.diagnose_against(facts.fp32.reference.reweighted(given))):
        return None
    comparison = analysis.diagnosis.comparison
    ratio = finding.ratio or math.nan
    if analysis.diagnosis.findings and not facts.loop.has_engine:  # no clipping stands between the two norms
        ratio = comparison.applied.norm / (comparison.true.norm or math.nan)
    if objective.is_over_targets(facts.records):
        promised = objective.OVER_TARGETS
    else:
        promised = "the mean over micro-batches" + (" and ranks" if len(facts.records) > 1 else "")
    message = (
        f"applied {ratio:.3g} of the true gradient: {promise.by} promises {promised}, but at "
        f"{facts.first.passes[0].place} it weighs each loss by {_listed(given)} in place of {_listed(due)}"
    )
    tags = facts.tags
    if facts.first.passes[-1].loss.divided_by_count and not facts.loop.rank_divisors and promise.count:
        pooled = objective.pooled_passes(promise, facts.first, facts.records)
        targets = sum(each.loss.targets or 0 for each in pooled)
        if targets not in (0, promise.count):
            message += f". It counts {promise.count:g} targets, and the loss has {targets}"
            rows = sum(each.promise.rows for each in pooled if each.promise)
            tags += ("miscounted",) if 0 < promise.count - targets <= rows else ()
    elif facts.loop.rank_divisors:
        message += ". That includes the divisor which the script has set for the sum over the ranks"
    elif promise.hint:
        message += f". {promise.hint}"
        tags += promise.tags
    signature = ("wrong_mean",) if finding.signature in ((UNEXPLAINED,), ("wrong_norm",)) else finding.signature
    return replace(finding, signature=signature, message=message, ratio=ratio, parameter=None, tags=tags)


def _listed(loss_weights: list[list[float]]) -> str:
    return some(dict.fromkeys(f"{weight:.3g}" for rank in loss_weights for weight in rank), 4)


def _recomputed(facts: Facts, finding: Finding) -> Finding | None:
    """Name the finding if a weight with a wrong gradient lies in a checkpointed block that was seen to go wrong."""
    wrong = facts.gradient.diagnosis.wrong_weights
    if finding.signature not in ((UNEXPLAINED,), ("zero",)):
        return None
    for block in (block for record in facts.records if record.loop for block in record.loop.recomputations):
        if names := [name for name in wrong if name in block.weights]:
            is_empty = all(map(facts.gradient.is_empty, names))
            cause, fix = RECOMPUTED[block.cause]
            message = (
                f"the backward pass at {facts.first.passes[-1].place} gives {'no' if is_empty else 'a wrong'} gradient "
                f"to {some(names)}: the checkpointed block at {block.place} {cause}. {fix}"
            )
            signature = "no_gradient" if is_empty else "recomputed"
            return replace(finding, signature=(signature,), message=message, parameter=names[0])
    return None


def _miscompiled(facts: Facts, finding: Finding) -> Finding | None:
    """Name the finding if a compiled graph's results are already wrong, by enough to change the loss."""
    graphs = [graph for record in facts.records if record.loop for graph in record.loop.graphs]
    worst = max(graphs, key=lambda graph: graph.error, default=None)
    if not (worst and worst.error > SMALLEST_ERROR and finding.signature == (UNEXPLAINED,)):
        return None
    if not facts.fp32.reference.unfaithful():
        return None
    message = (
        f"{finding.message}: the results of the compiled code at {worst.place} are off by {worst.error:.0%} from those "
        "of the same graph run eagerly, so --eager should pass"
    )
    return replace(finding, signature=("miscompiled",), message=message, tags=("compiled",))


def _across_ranks(facts: Facts, finding: Finding) -> Finding | None:
    """Name the finding if ranks share the model. A factor that is a count of ranks has its cause there too."""
    analysis, mesh = facts.gradient, facts.first.mesh
    if not (mesh and set(finding.signature) <= MAY_BE_ACROSS_RANKS):
        return None
    _require_a_faithful_tape(facts)
    true, wrong = facts.fp32.result.gradients, analysis.diagnosis.wrong_weights
    if cause := across_ranks.CauseFinder(facts.records, mesh, analysis.unclipped, true, wrong).find():
        return replace(finding, signature=(cause.signature,), message=cause.message, parameter=cause.weight, rank=None)
    return None


def _missing(facts: Facts, finding: Finding) -> Finding | None:
    """Name the finding if some weights got none of their gradient."""
    analysis = facts.gradient
    wrong = analysis.diagnosis.wrong_weights
    if analysis.recorded.observed:
        empty = [name for name in wrong if analysis.is_empty(name)]
        if empty and finding.signature in ((UNEXPLAINED,), ("zero",)):
            return replace(finding, signature=("no_gradient",), message=_why_empty(facts, empty), parameter=empty[0])
    elif finding.signature == (UNEXPLAINED,) and wrong and not _are_idle(facts):
        # A gradient that was read back from the update is never exactly zero, so this is a hypothesis to be tested.
        comparison = analysis.diagnosis.comparison
        factors = np.where(np.isin(comparison.names, wrong), 0.0, 1.0)
        if comparison.fit(Hypothesis(facts.expected.clip_norm, 1.0, factors)).used <= 1:
            count = f"{len(wrong)} of {len(comparison.names)} tensors got none"
            message = f"the loss depends on it, yet no gradient reached it; {count}"
            return replace(finding, signature=("no_gradient",), message=message)
    return None


def _why_empty(facts: Facts, empty: list[str]) -> str:
    last = facts.first.passes[-1]
    message = f"the loss depends on {some(empty)}, but the backward pass at {last.place} gives no gradient there"
    if facts.loop.has_engine and not facts.gradient.applied:
        return f"{message}. The step{facts.at_place} bypasses the engine, which has the gradients: step that instead"
    return message


def _left_over(facts: Facts, finding: Finding) -> Finding | None:
    """An engine clears gradients out of sight, so what is left over from the last step shows only by its direction."""
    diagnosis, applied, true = facts.gradient.diagnosis, facts.gradient.applied, facts.fp32.result.gradients
    comparison = diagnosis.comparison
    clip_factor = float(Hypothesis(facts.expected.clip_norm).factor(comparison.true.norm))
    budgets = dict(zip(comparison.names, diagnosis.fit.budgets, strict=True))
    for name in diagnosis.wrong_weights:
        if name not in facts.last_applied or name not in applied:
            continue
        extra, last = applied[name].double(), facts.last_applied[name].double()
        if name in true:
            extra = extra - true[name].reshape(-1) * clip_factor
        share = extra.dot(last) / last.dot(last)
        if share > 0 and (extra - share * last).norm() <= budgets[name] + comparison.floor * extra.norm():
            message = f"the step{facts.at_place} applies {share:.3g} of the last step's gradient again"
            if name not in true:
                message += ", although this weight has no part in the loss"
            return replace(finding, signature=("left_over",), message=message, parameter=name)
    return None


def _are_idle(facts: Facts) -> bool:
    """Tell whether all weights with a wrong gradient are ones that have no true gradient in this step."""
    fit = facts.gradient.diagnosis.fit
    wrong = fit.errors > fit.budgets
    return bool(wrong.any()) and not fit.sizes[wrong].any()


def _applied_while_idle(facts: Facts, finding: Finding) -> Finding | None:
    if not _are_idle(facts):
        return None
    message = "it had no part in the loss of this step, yet a gradient was applied to it"
    return replace(finding, signature=("left_over",), message=message)


def _located(facts: Facts, finding: Finding) -> Finding:
    """Say between which two weights the backward pass goes wrong. A script's probe traces that more closely itself."""
    if facts.first.loop:
        return finding
    diagnosis = facts.gradient.diagnosis
    wrong = set(diagnosis.wrong_weights)
    right = set(compress(diagnosis.comparison.names, diagnosis.fit.judged)) - wrong
    # The suite notes each weight when its layer has run, so these are in the order of the forward pass.
    in_order = [name for name in facts.first.precision.working if name in wrong or name in right]
    last = max((index for index, name in enumerate(in_order) if name in wrong), default=None)
    if last is None:
        return finding
    layer = in_order[last].rpartition(".")[0]
    following = next((name for name in in_order[last:] if name.rpartition(".")[0] != layer), None)
    if following is None:
        return finding
    message = (
        f"{finding.message}; {in_order[last]} is the last weight in the forward pass whose gradient is wrong, and "
        f"that of {following}, which comes after it, is right"
    )
    return replace(finding, message=message)


def _unclipped(facts: Facts, finding: Finding) -> Finding | None:
    norm, limit = facts.gradient.diagnosis.comparison.applied.norm, facts.expected.clip_norm
    if not (facts.fp32.norm_overflows and limit and norm > 2 * limit):
        return None
    message = f"the norm of a finite gradient overflows fp32, and {norm:.3g} was applied under a limit of {limit:.3g}"
    return replace(finding, signature=("not_clipped",), message=message)
