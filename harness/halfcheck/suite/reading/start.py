"""Finds what is not as new before the first step: masters that have moved, and optimizer state that is not zero."""

from collections.abc import Iterator

from halfcheck.optimizers import RULES, rule_for
from halfcheck.optimizers.twin import TwinWeight
from halfcheck.record.step import EarlyChange
from halfcheck.spec.case import Case
from halfcheck.spec.state_kinds import MASTER, MOMENTS, STEP_COUNT
from halfcheck.suite.reading.model import ModelInfo
from halfcheck.suite.recording.records import RECEIVED, StepState
from halfcheck.tensors import store
from halfcheck.tensors.values import norm


def early_changes(case: Case, model: ModelInfo, state: StepState) -> Iterator[EarlyChange]:
    for name, value in state.tensors[MASTER].kept.items():
        if not store.equal(value, model.weights.kept[name]):
            distance = (store.load(value).float() - model.weights[name]).abs().max().item()
            yield EarlyChange(MASTER, name, distance, _fits_a_dummy_step(case, model, state, name))
    for name, count in state.first.counts.items():
        if count:
            yield EarlyChange(STEP_COUNT, name, count, fits_dummy_step=count == 1)
    for kind, name, value in state.state():
        if kind in MOMENTS and not store.is_zero(value):
            yield EarlyChange(kind, name, norm(value), _fits_a_dummy_step(case, model, state, name))


def _fits_a_dummy_step(case: Case, model: ModelInfo, state: StepState, name: str) -> bool:
    """Tell whether a weight's state is what one step on a zero gradient gives."""
    tensors, optimizer = state.tensors, case.scenario.optimizer
    if optimizer.is_own_muon:  # its gradient is out of sight, and only decay is left
        weight, rates = model.weights[name], (optimizer.lr, *state.first.lrs)
        twins = (TwinWeight.of(weight, weight * (1 - lr * optimizer.weight_decay)) for lr in rates)
        return any(norm(tensors[MASTER][name] - twin.value) <= twin.allowed for twin in twins)
    if optimizer.kind not in RULES:
        return name in tensors[RECEIVED] and not tensors[RECEIVED][name].any()
    for (settings, names), scheduled in zip(optimizer.split(model.trainable), state.first.lrs, strict=True):
        rule = rule_for(settings)
        if name in names and all(name in tensors[slot] for slot in rule.slots):
            before = {MASTER: model.weights[name]}
            after = {kind: tensors[kind][name] for kind in (MASTER, *rule.slots)}
            # A scheduler may have set its rate before that step or after it.
            readings = (rule.recover(lr, 1, before, after) for lr in (settings.lr, scheduled))
            return any(not each.wrong and norm(each.gradient) <= each.slack for each in readings)
    return False
