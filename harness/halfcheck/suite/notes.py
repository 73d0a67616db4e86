"""What the suite states about a step beside its findings: costs, ranges, and what the step leaves untested."""

import math
from dataclasses import replace

import torch

from halfcheck.errors import NoReference
from halfcheck.judge.verdict import Verdict
from halfcheck.spec.precision import roundoff
from halfcheck.suite.reading.reader import ReadStep, StateReader
from halfcheck.suite.recording.records import RankState
from halfcheck.words import some


def add(verdict: Verdict, reader: StateReader, step: ReadStep, judged: dict[str, bool]) -> None:
    """Add the notes on the step that the judge has just seen. `judged` says which gradients have shown so far."""
    point, transition, case = verdict.points[-1], step.transition, reader.case
    if step.evidence.records[0].update.first_non_finite:
        return
    if point.skipped:
        verdict.notes.append(_overflow(step))
        return
    if transition.hides_gradient:
        verdict.leave_open("the size of the gradient, which the framework's Muon normalises out of sight")
    _leave_unread_state_open(verdict, reader, transition.after.first)
    if uncovered := sorted(set().union(*(each.uncovered for each in transition.readings.values()))):
        verdict.leave_open(f"optimizer state that no rule covers: {', '.join(uncovered)}")
    if _has_faint_decay(reader, step):
        verdict.leave_open("weight decay, which is too faint to show in half weights")
    if point.budget_used is not None and not transition.applied_before:
        verdict.notes += _cost_of_rounded_buffers(reader, step, judged)
        if case.precision == "fp16" and not reader.model.built_in:
            verdict.layers = step.tapes.layers(transition.fp32.scale)


def _leave_unread_state_open(verdict: Verdict, reader: StateReader, state: RankState) -> None:
    if reader.case.ranks == 1 and reader.case.scenario.save_after is None:
        return  # there is nothing to compare the state with
    if state.unreadable:
        verdict.leave_open(f"optimizer state that cannot be read: {some(sorted(state.unreadable))}")
    if state.shared is None:
        verdict.leave_open("the optimizer's param_groups, since the strategy's State has no optimizers")


def _has_faint_decay(reader: StateReader, step: ReadStep) -> bool:
    if reader.case.policy.masters or reader.model.built_in:  # the scenario strong_decay tries it on built-in models
        return False
    rates = zip(reader.groups, step.transition.before.first.lrs, strict=True)
    decays = [lr * settings.weight_decay for (settings, _), lr in rates if settings.kind == "adamw"]
    return any(0 < decay < 2 * roundoff(reader.case.dtype) for decay in decays)


def _cost_of_rounded_buffers(reader: StateReader, step: ReadStep, judged: dict[str, bool]) -> list[str]:
    """Compare the true gradient with the one at the workload's own constants, if the stack has rounded any."""
    true, handed = step.transition.fp32.result, step.inputs.buffers
    rounded = step.evidence.records[0].precision.rounded_buffers
    constants = [name for name in rounded if torch.equal(true.buffers[name], handed[name].to(true.buffers[name].dtype))]
    if not constants:
        return []
    head = f"the stack rounds the buffer {some(constants, 1)} to {reader.case.precision}"
    unrounded = handed | {name: reader.model.own_buffers[name] for name in constants}
    try:
        tapes = reader.references.at(replace(step.inputs, buffers=unrounded, fingerprints=None))
        exact = tapes.reweighted(step.evidence.expected.loss_weights).run().gradients
    except NoReference:
        return [f"{head}; the model does not run with it unrounded, so the cost was not measured"]
    sizes = {name: value.norm().item() for name, value in exact.items() if judged.get(name) and value.any()}
    errors = {name: (exact[name] - true.gradients.get(name, 0)).norm().item() for name in sizes}
    if not any(errors.values()):
        return [f"{head}, which does not change the gradient"]
    worst = max(sizes, key=lambda name: errors[name] / sizes[name])
    overall, most = math.hypot(*errors.values()) / math.hypot(*sizes.values()), errors[worst] / sizes[worst]
    return [f"{head}, which moves the gradient by {100 * overall:.3g}%, and by {100 * most:.3g}% in {worst}"]


def _overflow(step: ReadStep) -> str:
    state, fp32 = step.transition.after, step.transition.fp32
    for index, rank in enumerate(state.records):
        if where := rank.observed.first_non_finite:
            return f"step {state.number} overflowed, first in {where} on rank {index}"
    sizes = {name: value.abs().max().nan_to_num(math.inf).item() for name, value in fp32.result.gradients.items()}
    name = max(sizes, key=sizes.__getitem__, default="")
    return (
        f"step {state.number} overflowed, though every module's output and its gradient were finite; "
        f"the largest weight gradient is that of {name}, {sizes.get(name, 0) * fp32.scale:.3g} with the scale"
    )
