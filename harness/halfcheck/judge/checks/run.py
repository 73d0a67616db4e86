"""The run check: the records are whole, and the step is one that can be judged."""

from collections.abc import Iterator

from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.spec.state_kinds import MASTER


def record_is_complete(facts: Facts) -> Iterator[Finding]:
    masters = facts.after.tensors[MASTER]
    if untied := [(name, first) for name, first in facts.model.tied.items() if {name, first} <= masters.keys()]:
        message = (
            f"the model ties it to {untied[0][1]}, but the stack has made them two weights, which will drift apart"
        )
        yield Finding("update", ("untied",), facts.number, message, 0, untied[0][0])
        return
    for message in _gaps(facts):
        yield Finding("run", ("incomplete_record",), facts.number, message)


def _gaps(facts: Facts) -> Iterator[str]:
    model, step = facts.model, facts.after
    masters = step.tensors[MASTER]
    if missing := [name for name in model.trainable if name not in masters]:
        yield f"State.masters lacks {missing[0]!r}; it has {list(masters)[:5]}. Use job.parameters(model)"
    for kind, name, value in step.state():
        if name not in model.weights:
            yield f"the State has a {kind} for {name!r}, which is no parameter of the model"
        elif value.shape != (shape := model.weights.kept[name].shape):
            yield f"the {kind} of {name} has shape {[*value.shape]}, not {[*shape]}: gather it first"
    groups = len(facts.groups)
    if len(step.first.lrs) != groups:
        yield f"State.lrs has {len(step.first.lrs)} entries for {groups} parameter groups"


def has_not_diverged(facts: Facts) -> Iterator[Finding]:
    if facts.must_skip and not facts.case.scenario.is_guarded_by(facts.case.policy):
        message = "the fp32 gradient is not finite either, and this strategy does not promise to skip such a step"
        yield Finding("run", ("diverged",), facts.number, message)
