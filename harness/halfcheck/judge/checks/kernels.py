"""The checks that each custom backward pass is the derivative of its own forward pass."""

from collections.abc import Iterator

from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.record.kernels import BackwardTrial


def custom_backward_passes_use_their_gradient(facts: Facts) -> Iterator[Finding]:
    for trial in _trials(facts, "assumes_ones"):
        message = (
            f"{_mismatch(trial)}. It is right for an incoming gradient of ones, and the loss hands it another. "
            "Multiply by all of the incoming gradient"
        )
        yield facts.finding("wrong_backward", message)


def custom_backward_passes_are_derivatives(facts: Facts) -> Iterator[Finding]:
    for trial in _trials(facts, "differs"):
        yield facts.finding(
            "backward_differs", f"{_mismatch(trial)}. That is a fault, unless it is meant as a surrogate"
        )
    for trial in _trials(facts, "differs_for_others"):
        message = (
            f"for a random incoming gradient, {_mismatch(trial)}. It is right for the one that it gets now, so it will "
            "go wrong once the loss is scaled or weighted"
        )
        yield facts.finding("backward_differs", message)


def _trials(facts: Facts, outcome: str) -> list[BackwardTrial]:
    """Return one trial of each kernel that had this outcome, unless the loss scale has already shown its fault."""
    if any(effect.part == "added_gradient" for effect in facts.loop.scale_effects):
        return []
    return list({trial.name: trial for trial in facts.loop.backward_trials if trial.outcome == outcome}.values())


def _mismatch(trial: BackwardTrial) -> str:
    return (
        f"the backward pass of {trial.name} at {trial.place} gives its argument {trial.argument} a gradient that is "
        f"off by {trial.error:.0%} from the derivative of its forward pass"
    )
