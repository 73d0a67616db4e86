"""What is legal, has been measured, and is seldom meant. Each of these gives a warning, and no fault.

Most of them look at all steps of one optimizer, since a script may do any of this once on purpose.
"""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from halfcheck.judge import objective
from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.record.loop import Loop
from halfcheck.record.step import StepRecord
from halfcheck.replay import noise
from halfcheck.spec.objective import is_same_factor
from halfcheck.spec.precision import DTYPES
from halfcheck.tensors.values import norm
from halfcheck.words import some

FEWEST_STEPS = 2  # in which a habit can show
MUCH = 0.1  # as a share of a gradient, or of a model's weights


def clipping_touches_a_gradient(facts: Facts) -> Iterator[Finding]:
    if facts.records is not facts.history[-1].records:
        return  # the optimizer that stepped last speaks for all
    for place, limit in facts.loop.setup.idle_clips.items():
        message = (
            f"the clipping to {limit:g} at {place} touched no gradient that a step went on to use, in "
            f"{len(facts.history)} steps. Call it between backward() and step(), on the weights that are trained, and "
            "not on a generator that has been used up"
        )
        if facts.loop.has_engine:
            message += ". This engine keeps the gradients to itself, so set the limit in its own settings"
        yield facts.finding("idle_clipping", message, step=None)


def clipping_cuts_the_whole_sum(facts: Facts) -> Iterator[Finding]:
    for record, loop in _natural_steps(facts):
        for clip in (clip for clip in loop.clips if clip.of_partial_sum):
            message = (
                f"the clipping at {clip.place} cuts a partial sum to {clip.kept:.3g} of its size, before the last of "
                f"{len(record.passes)} backward passes, so the earlier ones count for less. "
                "Clip once, just before the step"
            )
            yield facts.finding("partial_clipping", message, step=record.number)


def clipping_counts_only_used_gradients(facts: Facts) -> Iterator[Finding]:
    for record, loop in _natural_steps(facts):
        for clip in (clip for clip in loop.clips if clip.unheld_share > MUCH and not clip.scaled_bystander):
            message = (
                f"{clip.unheld_share:.0%} of the squared norm that is clipped at {clip.place} lies in "
                f"{some(sorted(loop.usage.unheld))}, which no optimizer holds or clears, so it grows from step to step "
                "and cuts the other gradients. Clip only the optimizer's weights, or freeze the rest"
            )
            yield facts.finding("clipping_counts_unused", message, step=record.number)


def every_pass_is_used(facts: Facts) -> Iterator[Finding]:
    steps = _natural_steps(facts)
    if len(steps) < FEWEST_STEPS:
        return
    _, last = steps[-1]
    for place in last.unused:
        if all(place in loop.unused for _, loop in steps):
            message = (
                f"the gradient of the backward pass at {place} is cleared before anything has used it, in all "
                f"{len(steps)} steps at {last.place}. Call zero_grad() once for each step, before its first pass"
            )
            yield facts.finding("unused_pass", message, step=None)


def every_term_has_a_gradient(facts: Facts) -> Iterator[Finding]:
    """A summand that is the same in every step is a constant of the formula, as in `1 - overlap`."""
    steps = [[term for each in record.passes for term in each.loss.dead_terms] for record, _ in _natural_steps(facts)]
    if len(steps) < FEWEST_STEPS or any("no_gradient" in each.signature for each in facts.earlier_findings):
        return
    for place in dict(steps[0]):
        values = [[value for at, value in terms if at == place] for terms in steps]
        if all(values) and all(one != other for one, other in zip(values, values[1:], strict=False)):
            message = (
                f"a term of the loss at {place}, of {values[0][0]:.3g} in the first step, is computed from the weights "
                "and gives them no gradient. It has gone through .item(), .data, detach(), no_grad or a discrete choice"
            )
            yield facts.finding("dead_term", message, step=None)


def mean_is_a_mean(facts: Facts) -> Iterator[Finding]:
    """A mean loss may have any weight, but one that is just the count of ranks or of micro-batches is seldom meant."""
    steps = [records for records in facts.steps if records[0].passes and records[0].is_natural]
    if not steps or facts.loop.doubts or any(finding.check == "gradient" for finding in facts.earlier_findings):
        return
    record, ranks = steps[0][0], len(steps[0])
    count = len(record.passes)
    if len({each.place for each in record.passes}) > 1 or len(record.passes[-1].loss.reductions) > 1:
        return
    suspects = {
        1 / count: f"divided twice by the {count} micro-batches",
        1 / ranks: f"divided twice by the {ranks} ranks",
    }
    if record.mesh:
        if record.passes[-1].loss.reductions not in (["mean"], ["sum"]):
            return  # the loss ends in an exchange, behind which its terms are not followed
        losses = f"where the ranks have {len(record.mesh.first_losses)} different losses"
        for size in record.mesh.counts:
            suspects |= {1 / size: f"divided by {size} too often, {losses}", size: f"summed over {size} ranks"}
        suspects.pop(count, None)  # a sum over the micro-batches is the script's choice
    elif objective.rank_weight(record) != 1:
        suspects[ranks] = f"summed over the {ranks} ranks"
    for weight, cause in suspects.items():
        if all(objective.adds_up_to(weight, records) for records in steps) and not _is_mean(steps):
            message = (
                f"the weights of all targets in the loss at {record.passes[-1].place} add up to {weight:.3g}, as if "
                f"the mean were {cause}"
            )
            message += "" if record.mesh else ". DDP, FSDP and most trainers take the mean themselves"
            yield facts.finding("odd_weight", message, step=None, ratio=weight)


def ranks_get_different_data(facts: Facts) -> Iterator[Finding]:
    steps = [records for records in facts.steps if records[0].passes]
    if len(facts.records) < 2 or len(steps) < FEWEST_STEPS:
        return
    mesh = facts.first.mesh
    for rank in [replica[0] for replica in mesh.replicas[1:]] if mesh else range(1, len(facts.records)):
        pairs = [(records[0], records[rank]) for records in steps]
        has_same_losses = all(_losses(one) == _losses(other) for one, other in pairs)
        data_changes = any(_data(records[0]) != _data(steps[0][0]) for records in steps)
        if all(_data(one) == _data(other) for one, other in pairs) and (has_same_losses or data_changes):
            message = (
                f"rank {rank} has the same data as rank 0 in the backward pass at {steps[0][0].passes[-1].place}, in "
                f"all {len(steps)} steps, so it adds nothing. Use a DistributedSampler, or a seed for each rank's data"
            )
            yield facts.finding("same_data", message, step=None)


def model_is_in_training_mode(facts: Facts) -> Iterator[Finding]:
    steps = _natural_steps(facts)
    if steps and steps[-1][1].idle_layers:
        record, loop = next((record, loop) for record, loop in steps if loop.idle_layers)
        layers = some(f"{count} {kind}" for kind, count in Counter(loop.idle_layers).items())
        message = (
            f"the whole model is in evaluation mode in the step at {loop.place}, which switches off {layers}. "
            "Call model.train() before training, and after each evaluation"
        )
        yield facts.finding("evaluation_mode", message, step=record.number)


def optimizer_keeps_its_state(facts: Facts) -> Iterator[Finding]:
    later = [records[0].loop for records in facts.steps[1:] if not records[0].update.skipped]
    if len(later) >= FEWEST_STEPS and all(loop and loop.has_new_optimizer for loop in later):
        optimizer = facts.first.optimizer
        message = (
            f"the {optimizer.kind} from {optimizer.created_at} is made anew for each of {len(later) + 1} steps, and so "
            "forgets its state. Make it once, before the loop"
        )
        yield facts.finding("new_optimizer", message, step=None)


def targets_are_the_next_tokens(facts: Facts) -> Iterator[Finding]:
    offset = facts.loop.target_offset
    if offset in (None, 1):
        return
    assert offset is not None
    if offset < 1:
        effect = "a token that it has just been given, so it learns to copy. Shift the labels by one"
    else:
        effect = f"the token {offset} places ahead. Shift the labels once: a model of transformers does that itself"
    message = f"the causal model behind the loss at {facts.first.passes[-1].place} is trained to predict {effect}"
    yield facts.finding("shifted_targets", message + f" (an offset of {offset}, in place of 1)")


def predictions_meet_their_own_targets(facts: Facts) -> Iterator[Finding]:
    for each in facts.first.passes if facts.number == 1 else ():
        if rows := each.loss.crossed_rows:
            message = (
                f"the loss at {each.place} pairs each of {rows} predictions with all {rows} targets, since shapes "
                f"({rows}, 1) and ({rows},) broadcast to ({rows}, {rows}). Give both the same shape"
            )
            yield facts.finding("broadcast_loss", message)


def cached_gradients_meet_the_same_results(facts: Facts) -> Iterator[Finding]:
    for record, _ in _natural_steps(facts):
        for each in (each for each in record.passes if each.cache_error > MUCH / 2):
            message = (
                f"the gradient that is cached at {each.place} is handed on to results that differ by "
                f"{each.cache_error:.0%} from the cached ones. Restore the random state before running a chunk again"
            )
            yield facts.finding("stale_cache", message, step=record.number)


def gathered_results_get_their_gradient(facts: Facts) -> Iterator[Finding]:
    """If every rank computes the whole loss, each gives its own part all of its gradient, and none is lost."""
    place = next((each.loss.gathered_at for each in facts.first.passes if each.loss.gathered_at), None)
    sums = [sum(_losses(record)) for record in facts.records]
    if place and not all(is_same_factor(each, sums[0]) for each in sums):
        message = (
            f"the loss reads the results of {len(sums)} ranks from the gathering at {place}, which has no backward "
            "pass, and differs between the ranks. So no result gets a gradient from the other ranks' losses. "
            "Gather with torch.distributed.nn.all_gather"
        )
        yield facts.finding("gathered_without_gradient", message, step=None)


def gradients_do_not_underflow(facts: Facts) -> Iterator[Finding]:
    """A large error is put down to underflow only if a rounding replay under a larger scale is free of it."""
    is_first = all(past.overflowed for past in facts.earlier)
    if not (is_first and "fp16" in facts.first.precision.computed_in and facts.has_gradient) or facts.findings:
        return
    names, fit, shapes = (
        facts.gradient.diagnosis.comparison.names,
        facts.gradient.diagnosis.fit,
        facts.first.weights.shapes,
    )
    errors = {
        name: error / size
        for name, error, size in zip(names, fit.errors, fit.sizes, strict=True)
        if error > MUCH * size > 0 and name not in facts.gradient.unseen
    }
    enough = MUCH * sum(shape.numel() for shape in shapes.values())
    if sum(shapes[name].numel() for name in errors) < enough:
        return
    safe_scale = facts.fp32.reference.peaks().safe_scale(DTYPES["fp16"])
    if not facts.scale < safe_scale < math.inf:
        return
    true = facts.fp32.result.gradients
    sample = facts.fp32.reference.run(noise.Noise("underflow"), 2.0 ** math.floor(math.log2(safe_scale))).gradients
    mended = [name for name in errors if noise.MARGIN * norm(sample[name] - true[name]) < MUCH * norm(true[name])]
    if sum(shapes[name].numel() for name in mended) >= enough:
        fix = "Use a GradScaler, or bf16" if facts.scale == 1 else f"The loss scale of {facts.scale:g} is too small"
        message = (
            f"fp16 gradients underflow in the backward pass at {facts.first.passes[-1].place}: those of {some(mended)} "
            f"are off by {np.median([errors[name] for name in mended]):.0%}, which a larger scale would mend. {fix}"
        )
        yield facts.finding("underflow", message)


def amp_is_not_switched_off(facts: Facts) -> Iterator[Finding]:
    if facts.loop.setup.needs_gpu and facts.records is facts.history[-1].records:
        yield facts.finding("needs_gpu", needs_gpu(facts.loop), step=None)


def needs_gpu(loop: Loop) -> str:
    return (
        f"torch has switched off {some(sorted(loop.setup.needs_gpu))} for want of a GPU, so the script did not run as "
        'it would on one. Run it on a GPU, or give its autocast and its GradScaler the device "cpu"'
    )


def _natural_steps(facts: Facts) -> list[tuple[StepRecord, Loop]]:
    """Return rank 0's steps that were taken, and were not provoked."""
    return [(records[0], records[0].loop) for records in facts.steps if records[0].loop and records[0].is_natural]


def _is_mean(steps: list[list[StepRecord]]) -> bool:
    return all(map(objective.adds_up_to_a_mean, steps))


def _losses(record: StepRecord) -> list[float]:
    return [each.loss.value for each in record.passes]


def _data(record: StepRecord) -> list[list[int]]:
    return [each.data for each in record.passes]
