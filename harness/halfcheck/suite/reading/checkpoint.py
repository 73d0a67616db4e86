"""Compares the state straight after loading a checkpoint with the state that was saved."""

import torch

from halfcheck.record.step import Checkpoint, StateChange
from halfcheck.spec.case import Case
from halfcheck.spec.state_kinds import MASTER
from halfcheck.suite.recording.records import EXPORTED, Incomplete, StepState
from halfcheck.tensors import store
from halfcheck.tensors.store import TensorStore
from halfcheck.tensors.values import digest

Digests = dict[tuple[str, str], int]  # by kind and weight


def read(case: Case, saved: TensorStore, loaded: StepState, at_start: Digests) -> Checkpoint:
    """`saved` has every weight of the model, as it was when the checkpoint was written.

    State that the first run had `at_start` too did not come from the checkpoint, and has a finding of its own.
    """
    checkpoint = Checkpoint()
    if case.scenario.load == "weights":
        for kind, name, value in loaded.state():
            if kind == MASTER and not _is_loaded(case, store.load(value), saved[name]):
                checkpoint.not_loaded.append(name)
            elif kind != MASTER and not (store.is_zero(value) or digest(value) == at_start.get((kind, name))):
                checkpoint.unwanted_state.append(StateChange(kind, name))
    exported, must_export = loaded.tensors[EXPORTED], case.scenario.load == "export"
    if must_export and not exported:
        raise Incomplete("State.exported is empty after loading, though the strategy has the feature 'export'")
    for name in saved if must_export else exported:
        if name not in exported:
            checkpoint.not_exported.append(name)
        elif not _are_same(exported[name], saved[name]):
            checkpoint.misexported.append(name)
    return checkpoint


def _is_loaded(case: Case, master: torch.Tensor, saved: torch.Tensor) -> bool:
    """A stack with half weights may load those, and make its masters from them."""
    if _are_same(master, saved):
        return True
    return case.policy.weights == "half" and _are_same(master, saved.to(case.dtype).to(saved.dtype))


def _are_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """A weight that was NaN when it was saved has a finding of its own, and rightly comes back as NaN."""
    return one.shape == other.shape and torch.allclose(one.float(), other.float(), rtol=0, atol=0, equal_nan=True)
