"""The checks on custom kernels: their backward passes are derivatives, and their fp8 scales fit."""

from collections.abc import Iterator

from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding
from halfcheck.record.kernels import BackwardTrial, Fp8Cast

FEWEST_STEPS = 2


def custom_backward_passes_use_their_gradient(facts: Facts) -> Iterator[Finding]:
    for trial in _with_outcome(_trials(facts), "assumes_ones"):
        message = (
            f"{_mismatch(trial)}. It is right for an incoming gradient of ones, and the loss hands it another. "
            "Multiply by all of the incoming gradient"
        )
        yield facts.finding("wrong_backward", message)


def custom_backward_passes_are_derivatives(facts: Facts) -> Iterator[Finding]:
    trials = _trials(facts)
    for trial in _with_outcome(trials, "differs"):
        yield facts.finding(
            "backward_differs", f"{_mismatch(trial)}. That is a fault, unless it is meant as a surrogate"
        )
    for message in latent_mismatches(trials):
        yield facts.finding("backward_differs", message)


def workloads_backward_passes_are_derivatives(facts: Facts) -> Iterator[Finding]:
    """The suite's true gradient rests on these passes, so a mismatch fails until it is accepted as a known issue."""
    for trial in _with_outcome(facts.first.backward_trials, "differs"):
        message = (
            f"{_mismatch(trial)}. The cause is in the workload, and not in the stack. If it is meant as a surrogate, "
            "accept it with --known-issues"
        )
        yield facts.finding("backward_differs", message, tags=(trial.name,))


def latent_mismatches(trials: list[BackwardTrial]) -> Iterator[str]:
    """Describe the mismatches that do no harm yet. They are warnings for a script, and notes in the suite."""
    for trial in _with_outcome(trials, "differs_for_others"):
        yield (
            f"for a random incoming gradient, {_mismatch(trial)}. It is right for the one that it gets now, so it will "
            "go wrong once the loss is scaled or weighted"
        )


def fp8_scales_fit(facts: Facts) -> Iterator[Finding]:
    """A delayed scale is a guess in the first step and may lag in any one, so it has to miss in all later steps."""
    loops = [records[0].loop for records in facts.steps[1:] if records[0].loop and records[0].is_natural]
    misses = [
        {(cast.place, cast.in_backward): cast for cast in loop.fp8_casts if cast.error > cast.allowed} for loop in loops
    ]
    for key, cast in misses[-1].items() if len(misses) >= FEWEST_STEPS else ():
        if all(key in each for each in misses):
            message = (
                f"{_loss(cast, f' at {cast.place}')}, in all {len(misses)} steps after the first. "
                "Take the scale from the tensor's present or recent maximum"
            )
            yield facts.finding("fp8_scale", message, step=None)


def declared_fp8_scales_fit(facts: Facts) -> Iterator[Finding]:
    """A policy promises scales that fit the present values, so one miss is a fault."""
    for record in facts.records:
        for cast in record.precision.fp8.casts if record.precision.fp8 else ():
            if cast.error > cast.allowed:
                message = f"{_loss(cast)}. Take the scale from the tensor's present maximum"
                yield facts.finding("fp8_scale", message, cast.place, rank=record.rank)


def _loss(cast: Fp8Cast, at_place: str = "") -> str:
    cause = "are cut off" if cast.reach > 1 else "underflow"
    return (
        f"a cast to {cast.dtype}{' in the backward pass' if cast.in_backward else ''}{at_place} loses "
        f"{cast.error:.0%} of its tensor, where rounding explains {cast.allowed:.0%}. The values reach "
        f"{cast.reach:.2g} times the format's largest, and {cause}"
    )


def _trials(facts: Facts) -> list[BackwardTrial]:
    """Return the step's trials, unless the loss scale has already shown a kernel's fault."""
    loop = facts.first.loop
    if loop is None:
        return facts.first.backward_trials
    return [] if any(effect.part == "added_gradient" for effect in loop.scale_effects) else loop.backward_trials


def _with_outcome(trials: list[BackwardTrial], outcome: str) -> list[BackwardTrial]:
    """Return one trial of each kernel that had this outcome."""
    return list({trial.name: trial for trial in trials if trial.outcome == outcome}.values())


def _mismatch(trial: BackwardTrial) -> str:
    return (
        f"the backward pass of {trial.name} at {trial.place} gives its argument {trial.argument} a gradient that is "
        f"off by {trial.error:.0%} from the derivative of its forward pass"
    )
