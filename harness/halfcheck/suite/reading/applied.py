"""Reads the gradient that a step applied to each weight back from two successive states."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch

from halfcheck.optimizers import RULES, rule_for
from halfcheck.optimizers.rounding import Arithmetic
from halfcheck.optimizers.rule import Recovered
from halfcheck.spec.scenario import Optim
from halfcheck.spec.state_kinds import MASTER
from halfcheck.suite.recording.records import RECEIVED, Incomplete, StepState
from halfcheck.tensors import store


@dataclass(frozen=True)
class Reading:
    """What one weight's update says about its gradient."""

    recovered: Recovered
    count: int
    """The step count that the optimizer has now."""
    expected_count: int
    uncovered: set[str]
    """The keys of the optimizer's state for this parameter that its rule knows nothing of."""


def read(
    groups: list[tuple[Optim, list[str]]],
    used: Collection[str],
    before: StepState,
    after: StepState,
    applied_steps: int,
    stochastic: bool,
) -> Iterator[tuple[str, Reading]]:
    """Yield the update of each parameter that has a true gradient, as those in `used` do, or that changed."""
    file = store.TensorFile()
    for (settings, names), lr in zip(groups, before.first.lrs, strict=True):
        if settings.kind not in RULES:
            yield from _as_received(names, used, before, after)
            continue
        rule = rule_for(settings)
        kinds = (MASTER, *rule.slots)
        for name in names:
            old, new = (
                {k: step.tensors[k].kept[name] for k in kinds if name in step.tensors[k]} for step in (before, after)
            )
            untouched = all(store.equal(x, old[k]) if k in old else store.is_zero(x) for k, x in new.items())
            if name not in used and untouched:
                continue  # torch passes over a parameter without a gradient; flat optimizers give it zero
            if untouched:
                new = dict.fromkeys(kinds, torch.zeros(new[MASTER].shape, dtype=new[MASTER].dtype)) | new
            if missing := [kind for kind in kinds if kind not in new]:
                raise Incomplete(f"State.optimizer[{name!r}] lacks {missing[0]!r} after step {after.number}")
            count = after.first.counts.get(name, applied_steps)
            counted = rule.counts_steps and name in after.first.counts
            expected = before.first.counts.get(name, 0) + 1 if counted else count
            uncovered = after.first.slots.get(name, set()) - {*kinds, "step"}
            arithmetic = Arithmetic(new[MASTER].dtype, stochastic, compensated=bool(uncovered))
            recovered = rule.recover(lr, max(count, 1), old, new, arithmetic, file)
            # A count that other groups advance too may have stood anywhere on its way when this one was updated.
            counts = range(expected, count)[: len(groups)]
            earlier = (rule.recover(lr, each, old, new, arithmetic, file) for each in counts)
            recovered = next((each for each in earlier if not each.wrong), recovered) if recovered.wrong else recovered
            yield name, Reading(recovered, count, expected, uncovered)


def _as_received(
    names: list[str], used: Collection[str], before: StepState, after: StepState
) -> Iterator[tuple[str, Reading]]:
    """Take the gradient as the optimizer's step received it. A twin of the optimizer judges the update itself."""
    arithmetic = Arithmetic(torch.float32)
    for name in names:
        old, new, gradient = (
            before.tensors[MASTER][name],
            after.tensors[MASTER][name],
            after.tensors[RECEIVED].get(name),
        )
        if gradient is None and not torch.equal(old, new):
            raise Incomplete(f"State.optimizer[{name!r}] lacks {RECEIVED!r}: give all the state of job.optimizer()")
        if gradient is not None or name in used:
            flat = (torch.zeros_like(new) if gradient is None else gradient).float().reshape(-1)
            slack = arithmetic.error * flat.double().norm().item() + arithmetic.tiny * math.sqrt(len(flat))
            yield name, Reading(Recovered(after.tensors[RECEIVED].kept.get(name, flat), slack), 0, 0, set())
