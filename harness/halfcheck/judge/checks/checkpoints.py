"""The checks on what else a checkpoint is used for. `facts.before` is the step after which it was saved."""

from collections.abc import Iterator

import torch

from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.spec.state_kinds import MASTER
from halfcheck.suite.recording.records import EXPORTED, Incomplete
from halfcheck.tensors import store


def only_weights_are_loaded(facts: Facts) -> Iterator[Finding]:
    """A stack with half weights may load those, and make its masters from them."""
    for kind, name, kept in facts.after.state():
        value, saved = store.load(kept), facts.before.tensors[MASTER][name]
        rounded = saved.to(facts.case.dtype).to(saved.dtype) if facts.case.policy.weights == "half" else saved
        if kind == MASTER and not (torch.equal(value, saved) or torch.equal(value, rounded)):
            message = "after a checkpoint was loaded for its weights, its master is not the saved one"
            yield Finding("resume", ("not_loaded",), facts.number, message, 0, name)
        elif kind != MASTER and value.any():
            message = f"only the weights were to be loaded, yet its {kind} is not zero"
            yield Finding("resume", ("moments_differ",), facts.number, message, 0, name)


def export_is_the_masters(facts: Facts) -> Iterator[Finding]:
    exported, wanted = facts.after.tensors[EXPORTED], facts.case.scenario.load == "export"
    if wanted and not exported:
        raise Incomplete("State.exported is empty after loading, though the strategy has the feature 'export'")
    for name in facts.model.weights if wanted else exported:
        saved, got = facts.model.weights[name], exported.get(name)
        if got is None or got.shape != saved.shape or not torch.equal(got.float(), saved.float()):
            message = f"the fp32 model that the framework hands out {'lacks it' if got is None else 'has other values'}"
            yield Finding("resume", ("wrong_export",), facts.number, message, 0, name)
