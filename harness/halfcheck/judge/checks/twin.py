"""The update check for optimizers without a rule of their own: the masters move as those of a twin do."""

import math
from collections.abc import Iterator

from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.spec.state_kinds import MASTER
from halfcheck.suite.recording.records import RECEIVED
from halfcheck.tensors.store import TensorStore


def follow_a_dummy_step(facts: Facts) -> Iterator[Finding]:
    """A step before training has a finding of its own. The twin takes it too, so that it does not show as several."""
    if received := facts.after.tensors[RECEIVED]:
        masters = {name: facts.model.weights[name].to(x.dtype) for name, x in facts.after.tensors[MASTER].items()}
        facts.references.update(TensorStore(masters), received, facts.after.first.lrs)
    yield from ()


def moves_as_the_twin(facts: Facts) -> Iterator[Finding]:
    before, after = facts.before.tensors[MASTER], facts.after.tensors[MASTER]
    for name, expected in facts.twin.items():
        error = (after[name] - expected.value).norm().item()
        if error <= expected.allowed:
            continue
        due = (expected.value - before[name]).norm().item()
        ratio = (after[name].float() - before[name]).norm().item() / due if due else None
        message = (
            f"its update is{f' {ratio:.3g} times as large as' if ratio is not None else ' not'} that of the same "
            f"optimizer in plain PyTorch, and off by {error:.3g}; rounding explains {expected.allowed:.3g}"
        )
        muon = facts.case.scenario.optimizer.kind == "muon"
        message += _treated_as_a_gradient(facts) if muon else ""
        yield Finding("update", ("not_orthogonal" if muon else "wrong_master",), facts.number, message, 0, name, ratio)


def _treated_as_a_gradient(facts: Facts) -> str:
    """Say so if the whole update is the right one, but was clipped or unscaled as the gradient should have been."""
    before, after, limit = facts.before.tensors[MASTER], facts.after.tensors[MASTER], facts.case.scenario.clip_norm
    moves = {name: each.value - before[name] for name, each in facts.twin.items()}
    norm = math.hypot(*(move.norm() for move in moves.values()))
    clipped = min(1, limit * facts.before.first.lrs[0] / norm) if limit and norm else 1
    factors = {
        "clipped": clipped,
        "divided by the loss scale": 1 / facts.scale,
        "clipped and divided by the loss scale": clipped / facts.scale,
    }
    for words, factor in factors.items():
        errors = {name: (after[name] - before[name] - factor * move).norm() for name, move in moves.items()}
        if all(error <= factor * facts.twin[name].allowed for name, error in errors.items()):
            return f", as if the update had been {words}"
    return ""
