"""The figures and notes of a verdict: all that it says besides its findings."""

import math
from dataclasses import replace

import torch

from halfcheck.errors import NoReference
from halfcheck.judge import checks, working
from halfcheck.judge.facts import Facts
from halfcheck.judge.sensitivity import Sensitivity
from halfcheck.judge.verdict import Point, Verdict
from halfcheck.spec.precision import HALF, roundoff
from halfcheck.spec.state_kinds import MASTER

REROUTED = (
    "the model makes discrete choices and this stack's forward pass rounds unlike plain PyTorch's, "
    "so the budget also covers near ties that fall the other way"
)


class Measurements:
    def __init__(self, verdict: Verdict) -> None:
        self._verdict = verdict
        self._sensitivity = Sensitivity()
        self._due = self._swallowed = 0
        self._saw_update = False
        self.judged = self._sensitivity.judged

    def add_step(self, facts: Facts) -> None:
        point = Point(facts.number, _loss(facts), facts.true.loss, facts.before.first.scale, facts.skipped)
        self._verdict.points.append(point)
        if facts.skipped and not facts.spoiled:
            self._verdict.notes.append(_overflow(facts))
        if checks.was_applied(facts):
            self._add_updates(facts)
        if not checks.has_gradient(facts):
            if checks.was_applied(facts) and not facts.hides_gradient:
                self._verdict.leave_open("the gradient of the steps that ran on stale weights")
            return
        point.budget_used = facts.diagnosis.settled.used
        self._sensitivity.add(facts.diagnosis, facts.true.gradients)
        if facts.true.rerouted and REROUTED not in self._verdict.notes:
            self._verdict.notes.append(REROUTED)
        if not facts.applied_before:
            self._verdict.notes += _cost_of_rounded_buffers(facts, self.judged)
        if not facts.applied_before and facts.case.precision == "fp16" and not facts.model.built_in:
            self._verdict.layers = facts.reference.layers(facts.scale)

    def _add_updates(self, facts: Facts) -> None:
        updates, before, after = facts.updates, facts.before.tensors[MASTER], facts.after.tensors[MASTER]
        self._saw_update |= any(each.recovered.visible for each in updates.values())
        self._saw_update |= any(bias.due > 2 * bias.allowed for bias in facts.biases.values())
        for name, twin in facts.twin.items() if facts.has_twin else ():
            visible = twin.allowed < (twin.value - before[name]).norm().item()
            self._saw_update |= visible
            if facts.hides_gradient:
                self.judged[name] = self.judged.get(name, False) or visible
                self._verdict.leave_open("the size of the gradient, which the framework's Muon normalises out of sight")
        if uncovered := sorted(set().union(*(each.uncovered for each in updates.values()))):
            self._verdict.leave_open(f"optimizer state that no rule covers: {', '.join(uncovered)}")
        for (settings, names), lr in zip(facts.groups, facts.before.first.lrs, strict=True):
            faint = settings.kind == "adamw" and 0 < lr * settings.weight_decay < 2 * roundoff(facts.case.dtype)
            if faint and not (facts.case.policy.masters or facts.model.built_in):  # strong_decay tries it on those
                self._verdict.leave_open("weight decay, which is too faint to show in half weights")
            for name in names if lr and not facts.case.policy.masters else ():
                if name in facts.true.gradients and after.kept[name].dtype in HALF:
                    due = facts.true.gradients[name] != 0
                    self._due += int(due.sum())
                    self._swallowed += int((due & (before[name] == after[name])).sum())

    def add_drift(self, facts: Facts) -> None:
        fp32 = facts.drift.fp32
        for point, loss in zip(self._verdict.points, fp32, strict=True):
            point.fp32_loss = float(loss)
        self._verdict.notes.append(f"{facts.drift}; the fp32 loss fell from {fp32[0]:.3g} to {fp32[-1]:.3g}")

    def conclude(self) -> None:
        self._sensitivity.conclude(self._verdict)
        self._verdict.blind = not self._saw_update
        self._verdict.swallowed = self._swallowed / self._due if self._due else None


def _loss(facts: Facts) -> float | None:
    """Return the stack's mean loss, or the sum of losses that were each divided by the count of all targets."""
    terms = {"batches": 1, "rank_tokens": facts.window, "tokens": facts.window * facts.case.ranks}
    return facts.after.loss and facts.after.loss * terms[facts.case.policy.objective]


def _cost_of_rounded_buffers(facts: Facts, judged: dict[str, bool]) -> list[str]:
    """Compare the true gradient with the one at the workload's own constants, if the stack has rounded any."""
    model, true = facts.model, facts.true
    rounded = working.rounded_buffers(facts.case, model, facts.after.first.observed)
    handed = facts.inputs.buffers
    constants = [name for name in rounded if torch.equal(true.buffers[name], handed[name].to(true.buffers[name].dtype))]
    if not constants:
        return []
    more = f" and {len(constants) - 1} more" * (len(constants) > 1)
    head = f"the stack rounds the buffer {constants[0]}{more} to {facts.case.precision}"
    own = handed | {name: model.own_buffers[name] for name in constants}
    try:
        exact = facts.references.at(replace(facts.inputs, buffers=own, fingerprints=None)).run().gradients
    except NoReference:
        return [f"{head}; the model does not run with it unrounded, so the cost was not measured"]
    sizes = {name: value.norm().item() for name, value in exact.items() if judged.get(name) and value.any()}
    errors = {name: (exact[name] - true.gradients.get(name, 0)).norm().item() for name in sizes}
    if not any(errors.values()):
        return [f"{head}, which does not change the gradient"]
    worst = max(sizes, key=lambda name: errors[name] / sizes[name])
    overall, most = math.hypot(*errors.values()) / math.hypot(*sizes.values()), errors[worst] / sizes[worst]
    return [f"{head}, which moves the gradient by {100 * overall:.3g}%, and by {100 * most:.3g}% in {worst}"]


def _overflow(facts: Facts) -> str:
    for rank, record in enumerate(facts.after.records):
        if where := record.observed.first_non_finite:
            return f"step {facts.number} overflowed, first in {where} on rank {rank}"
    sizes = {name: value.abs().max().nan_to_num(math.inf).item() for name, value in facts.true.gradients.items()}
    name = max(sizes, key=sizes.__getitem__, default="")
    return (
        f"step {facts.number} overflowed, though every module's output and its gradient were finite; "
        f"the largest weight gradient is that of {name}, {sizes.get(name, 0) * facts.scale:.3g} with the scale"
    )
