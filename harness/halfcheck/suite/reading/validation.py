"""Makes sure that an adapter's state is one that can be read."""

from halfcheck.spec.case import Case
from halfcheck.spec.state_kinds import MASTER
from halfcheck.suite.reading.model import ModelInfo
from halfcheck.suite.recording.records import Incomplete, StepState


def untied(model: ModelInfo, state: StepState) -> dict[str, str]:
    """Return the tied weights for which the state has two masters, each with the name of its twin."""
    masters = state.tensors[MASTER]
    return {name: first for name, first in model.tied.items() if name in masters and first in masters}


def require_complete(case: Case, model: ModelInfo, state: StepState) -> None:
    """Raise `Incomplete` unless the state has each trained weight whole, and a rate for each group."""
    masters = state.tensors[MASTER]
    if missing := [name for name in model.trainable if name not in masters]:
        is_shared = state.first.observed.replica is not None
        fix = "Gather the other ranks' weights on every rank" if is_shared else "Use job.parameters(model)"
        raise Incomplete(f"State.masters lacks {missing[0]!r}; it has {list(masters)[:5]}. {fix}")
    for kind, name, value in state.state():
        if name not in model.weights:
            raise Incomplete(f"the State has a {kind} for {name!r}, which is no parameter of the model")
        if value.shape != (shape := model.weights.kept[name].shape):
            raise Incomplete(f"the {kind} of {name} has shape {[*value.shape]}, not {[*shape]}: gather it first")
    groups = len(case.scenario.optimizer.split(model.trainable))
    if len(state.first.lrs) != groups:
        raise Incomplete(f"State.lrs has {len(state.first.lrs)} entries for {groups} parameter groups")
