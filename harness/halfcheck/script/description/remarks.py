"""The lines under "Stated, and no fault", and those under "Not judged" that concern a part of what a check covers."""

from collections.abc import Iterator

from halfcheck.judge import half_weights, objective
from halfcheck.judge.checks.scale_law import own_scale
from halfcheck.judge.half_weights import Steps
from halfcheck.judge.repetitions import Runs
from halfcheck.record.kernels import BackwardTrial
from halfcheck.record.step import StepRecord
from halfcheck.script.evidence import loop_of
from halfcheck.words import some

SHAPING = {
    "identity": "leaves its input as it is, and changes only the gradient",
    "jumps": "has a forward pass that jumps, so its backward pass is an estimator",
    "straight_through": "hands its gradient straight through",
    "limits": "limits its gradient, and is right below that limit",
}


def choices(optimizers: list[Steps], last: list[StepRecord], faults: set[str]) -> Iterator[str]:
    """Yield what could be a mistake, but is the author's to decide. `faults` has the signatures that were found."""
    reached = {name for record in last for name in loop_of(record).usage.reached}
    explained = faults & {"replaced_weights", "no_gradient"}
    if (unheld := sorted(loop_of(last[0]).usage.unheld)) and not explained:
        yield f"only some of the weights are trained: no optimizer holds {some(unheld)}"
    for steps in optimizers:
        own = [records[0] for records in steps]
        if (idle := [name for name in own[-1].weights.shapes if name not in reached]) and not explained:
            yield f"no gradient for {some(idle)}: unused in these steps, or used under no_grad or in evaluation mode"
        if (share := half_weights.swallowed(steps)) is not None and "swallowed" not in faults:
            rate = half_weights.peak_lr(steps)
            yield f"without fp32 masters, rounding swallows {share:.0%} of the update at a learning rate of {rate:g}"
        if skipped := [str(each.number) for each in own if each.update.skipped and not loop_of(each).provoked]:
            yield f"overflows made the script skip step {some(skipped, 8)}"
        if "accumulation_lost" not in faults:
            yield from _other_window(own)
    shaping = (trial for trial in _backward_trials(optimizers) if trial.outcome in SHAPING)
    yield from dict.fromkeys(f"{trial.name} at {trial.place} {SHAPING[trial.outcome]}" for trial in shaping)
    yield from sorted(loop_of(last[0]).setup.remarks)


def gaps(optimizers: list[Steps], last: StepRecord, why_unprovoked: str) -> Iterator[str]:
    """Yield what the checks that ran could not see."""
    yield from sorted(loop_of(last).setup.not_seen)
    for name in sorted({trial.name for trial in _backward_trials(optimizers) if trial.outcome == "unknown"}):
        yield f"whether the backward pass of {name} is right, since finite differences failed on its forward pass"
    for place in loop_of(last).usage.waiting:
        yield f"the optimizer from {place}, which did not step; raise --steps if it begins later"
    for steps in optimizers:
        yield from _gaps_of_optimizer(steps)
    if missing := _missing_events([records for steps in optimizers for records in steps]):
        yield f"{' and '.join(missing)}, since {why_unprovoked}"


def _backward_trials(optimizers: list[Steps]) -> list[BackwardTrial]:
    return [trial for steps in optimizers for records in steps for trial in loop_of(records[0]).backward_trials]


def _other_window(records: list[StepRecord]) -> Iterator[str]:
    passes = max((record.passes for record in records), key=len)
    if not passes or not (promise := passes[-1].promise):
        return
    divisor = round(1 / promise.weight) if promise.weight else 1
    if divisor > 1 and divisor != len(passes):
        yield f"{promise.by} divides each loss by {divisor}, though a step has {len(passes)} micro-batches"


def _gaps_of_optimizer(steps: Steps) -> Iterator[str]:
    records = [record for each in steps for record in each]
    for kind in sorted({kind for record in records for kind in record.update.not_repeatable}):
        yield f"the update of {kind}, which cannot be repeated in fp32; its gradient was judged"
    yield from _gaps_of_state(records)
    if loop_of(records[-1]).by_hand:
        yield "the update and any last change to the gradient, which the script makes in its own way"
    if any(map(own_scale, records)):
        yield "how the script's own loss scale grows and meets an overflow, since neither can be brought on"
    if _scale_is_untested(steps):
        yield "whether the loss scale changes what the script does to the gradient by hand"
    if any(each[0].passes and objective.has_own_divisor(each) for each in steps):
        yield "whether the number that the script divides its summed loss by makes a mean of the step"
    if any(group.orthogonalizes for group in records[-1].optimizer.groups):
        yield "the direction of Muon's update; its size was judged"
    if unseen := sorted({name for record in records if record.gradients for name in record.gradients.unseen}):
        yield f"the gradient of {some(unseen)}, which the optimizer does not get from a backward pass" + (
            ", or which the script changes by more than a sum over ranks" if records[-1].mesh else ""
        )
    if any(record.mesh and record.mesh.has_free_factor for record in records):
        yield "a factor on the whole gradient, which reaches .grad only after the backward passes"
    if undecided := sorted({name for record in records if record.mesh for name in record.mesh.undecided}):
        yield (
            f"whether {some(undecided)} are meant as copies: they start equal on several ranks, and each gets its own "
            "gradient. They were judged as shards"
        )
    edits = [loop_of(record).edit for record in records if record.is_natural]
    if (factors := [edit.factor for edit in edits if edit]) and not records[-1].mesh:
        ends = " to ".join(dict.fromkeys(f"{factor:.3g}" for factor in (min(factors), max(factors))))
        size = "" if ends == "1" else f", which multiply their norm by {ends}"
        yield f"the script's own changes to the gradients{size}"
    if half_weights.swallowed(steps) is not None and half_weights.rate_may_rise(steps):
        yield "whether half weights swallow the updates at the rate which the script goes on to reach"


def _gaps_of_state(records: list[StepRecord]) -> Iterator[str]:
    kind = records[0].optimizer.kind
    digests = [record.state_digests for record in records if record.state_digests]
    if unreadable := sorted({label for each in digests for label in each.unreadable}):
        yield f"whether the ranks agree on {some(unreadable)} of {kind}, which cannot be read"
    if any(kind in record.update.not_repeatable for record in records):
        return  # the line on its update says that no clone could be tried
    if any(record.update.resume and record.update.resume.is_undecided for record in records):
        yield f"whether {kind} gets all its state back from its state_dict, which could not be tried on a clone"


def _scale_is_untested(steps: Steps) -> bool:
    outcomes = [runs.outcome for records in steps if (runs := Runs.of(records))]
    may_matter = any(loop_of(record).scale_may_matter for records in steps for record in records if record.is_natural)
    return may_matter and outcomes[-1:] in ([], ["open"])


def _missing_events(steps: Steps) -> list[str]:
    """Return the events that a dynamic loss scaler will meet, and that no judged step had."""
    scaled = [records for records in steps if records[0].scale.state and records[0].scale.state.interval]
    if not scaled:
        return []
    missing = []
    if not any(loop_of(records[0]).provoked == "growth" and not records[0].update.skipped for records in scaled):
        missing.append("a step on which the scale grows")
    flat = [record for records in steps for record in records]
    if not any(
        record.update.skipped or record.has_injected_inf or loop_of(record).dropped_overflows for record in flat
    ):
        missing.append("a step that overflows")
    return missing
