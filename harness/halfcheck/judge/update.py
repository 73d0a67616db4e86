"""The update check: given the gradient that was applied, all else is what the fp32 optimizer gives."""

from collections.abc import Iterator

import torch

from halfcheck.judge import optimizer
from halfcheck.judge.reference import Pass, Reference
from halfcheck.judge.verdict import Finding
from halfcheck.trace import MASTER, MOMENTS, Step


class Incomplete(Exception):
    """The record lacks something that the judge needs, which is the adapter's doing."""


def require_complete(reference: Reference, step: Step) -> None:
    masters = step.tensors[MASTER]
    if missing := [name for name in reference.trainable if name not in masters]:
        raise Incomplete(f"State.masters lacks {missing[0]!r}; it has {list(masters)[:5]}. Use job.parameters(model)")
    for kind in (MASTER, *MOMENTS):
        for name, value in step.tensors[kind].items():
            if name not in reference.weights:
                raise Incomplete(f"the State has a {kind} for {name!r}, which is no parameter of the model")
            if value.shape != (shape := reference.weights[name].shape):
                raise Incomplete(f"the {kind} of {name} has shape {[*value.shape]}, not {[*shape]}: gather it first")
    groups = len(reference.case.scenario.optimizer.split(reference.trainable))
    if len(step.first.lrs) != groups:
        raise Incomplete(f"State.lrs has {len(step.first.lrs)} entries for {groups} parameter groups")


def start(reference: Reference, step: Step) -> Iterator[Finding]:
    """Before the first step, nothing has happened yet."""
    for name, value in step.tensors[MASTER].items():
        if not torch.equal(value.float(), reference.weights[name]):
            off = (value - reference.weights[name]).abs().max().item()
            yield Finding("update", ("moved_at_start",), 0, f"before any step, its master is off by {off:.3g}", 0, name)
    for name, count in step.first.counts.items():
        if count:
            yield Finding("update", ("counted_at_start",), 0, f"before any step, its step count is {count}", 0, name)
    for kind in MOMENTS:
        for name, value in step.tensors[kind].items():
            if value.any():
                yield Finding("update", ("moved_at_start",), 0, f"before any step, its {kind} is not zero", 0, name)


def read(
    reference: Reference, true: Pass, before: Step, after: Step, applied_steps: int
) -> tuple[dict[str, optimizer.Reading], list[Finding]]:
    """The gradient that each parameter's optimizer applied, and whatever does not follow from it."""
    readings, findings = {}, []

    def found(signature: str, name: str, message: str) -> None:
        findings.append(Finding("update", (signature,), after.number, message, 0, name))

    groups = reference.case.scenario.optimizer.split(reference.trainable)
    for (settings, names), lr in zip(groups, before.first.lrs, strict=True):
        kinds = (MASTER, *optimizer.slots_of(settings))
        for name in names:
            old, new = (
                {k: step.tensors[k][name] for k in kinds if name in step.tensors[k]} for step in (before, after)
            )
            untouched = all(torch.equal(value, old[k]) if k in old else not value.any() for k, value in new.items())
            if name not in true.gradients and untouched:
                continue  # torch passes over a parameter without a gradient; flat optimizers give it zero
            if untouched:
                new = {kind: torch.zeros_like(new[MASTER]) for kind in kinds} | new
            if missing := [kind for kind in kinds if kind not in new]:
                raise Incomplete(f"State.optimizer[{name!r}] lacks {missing[0]!r} after step {after.number}")
            count = after.first.counts.get(name, applied_steps)
            wanted = before.first.counts.get(name, 0) + 1
            if name in after.first.counts and settings.kind != "sgd" and count != wanted:
                found("step_count", name, f"its step count is {count}, expected {wanted}")
            readings[name] = optimizer.read(settings, lr, max(count, 1), old, new)
            for kind, (error, allowed) in readings[name].wrong.items():
                message = f"its {kind} is off by {error:.3g} from the fp32 optimizer's; rounding explains {allowed:.3g}"
                found("wrong_master" if kind == MASTER else "wrong_moment", name, message)
    for name, value in after.tensors[MASTER].items():
        if name not in reference.trainable and not torch.equal(value.float(), reference.weights[name]):
            found("frozen_moved", name, "it is frozen, yet it changed")
    return readings, findings
