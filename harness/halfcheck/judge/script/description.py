"""Says what a script was seen to do: its setup, its author's choices, and what was not judged."""

import math
from collections import Counter
from collections.abc import Iterator

from halfcheck.judge.script import objective, whole_run
from halfcheck.judge.script.facts import precision_of
from halfcheck.judge.script.whole_run import Steps
from halfcheck.record.step import Clip, StepRecord
from halfcheck.words import some


def setup(optimizers: list[Steps], last: StepRecord) -> dict[str, str]:
    """Return a line for each label. Where optimizers differ, each has its own part."""
    lines = {
        "framework": " over ".join(last.setup.frameworks.values()) or "plain PyTorch",
        "ranks": f"{last.ranks} on {last.device}",
    }
    parts = [dict(_of_optimizer(steps)) for steps in optimizers]
    for label in dict.fromkeys(label for part in parts for label in part):
        texts = {number: part[label] for number, part in enumerate(parts, 1) if label in part}
        alike = len(set(texts.values())) == 1 and label != "optimizer" or len(parts) == 1
        lines[label] = next(iter(texts.values())) if alike else "; ".join(f"({at}) {x}" for at, x in texts.items())
    return lines


def _of_optimizer(steps: Steps) -> Iterator[tuple[str, str]]:
    own, last = [records[0] for records in steps], steps[-1][0]
    yield "precision", _precision(own)
    counts = Counter(len(record.passes) for record in own)
    yield "accumulation", "none" if max(counts) < 2 else f"{' or '.join(map(str, counts))} backward passes a step"
    clips = (_clip(clip) for record in own for clip in record.clips if clip.limit < math.inf)  # others only measure
    yield "clipping", some(dict.fromkeys(clips)) or "none"
    rates = some(dict.fromkeys(f"{group.lr:.3g}" for group in last.groups if group.lr is not None))
    size = sum(shape.numel() for shape in last.shapes.values())
    yield "optimizer", f"{last.kind} from {last.created_at}, {size:,} parameters{rates and ', learning rate '}{rates}"
    if with_passes := next((records for records in steps if records[0].passes), None):
        yield "objective", objective.describe(with_passes)
    if provoked := " and ".join(_provoked(steps)):
        yield "provoked", provoked.removesuffix(",")


def _provoked(steps: Steps) -> Iterator[str]:
    for number, records in enumerate(steps, 1):
        if records[0].provoked == "growth":
            lifted = steps[0][0].clips and not records[0].clips
            yield f"a growth of the scale on step {number}{', without clipping,' if lifted else ''}"
        if any(each.has_injected_inf for record in records for each in record.passes):
            yield f"an overflow on step {number}"


def _precision(records: list[StepRecord]) -> str:
    computed = {name for record in records for name in record.computed_in}
    working, masters = set().union(*(record.working_dtypes for record in records)), records[-1].master_dtypes
    words = f"{' and '.join(sorted(computed & {'fp16', 'bf16'})) or ' and '.join(sorted(computed))} compute"
    words += f", {' and '.join(sorted(working or masters))} weights"
    if precision_of(working) != "fp32":
        words += " with fp32 masters" if precision_of(masters) == "fp32" else " without masters"
    if scaler := records[0].scaler:
        return f"{words}, {'a dynamic' if scaler.interval else 'a fixed'} loss scale of {scaler.scale:g}"
    return words + ", no loss scaler" * ("fp16" in computed)


def _clip(clip: Clip) -> str:
    return f"by {'value' if clip.by_value else 'norm'} at {clip.limit:g}{clip.place and f' ({clip.place})'}"


def choices(optimizers: list[Steps], last: list[StepRecord], faults: set[str]) -> Iterator[str]:
    """Yield what could be a mistake, but is the author's to decide. `faults` has the signatures that were found."""
    reached = set().union(*(record.weights.reached for record in last))
    explained = faults & {"replaced_weights", "no_gradient"}
    if (unheld := sorted(last[0].weights.unheld)) and not explained:
        yield f"only some of the weights are trained: no optimizer holds {some(unheld)}"
    for steps in optimizers:
        record = steps[-1][0]
        if (idle := [name for name in record.shapes if name not in reached]) and not explained:
            yield f"no gradient for {some(idle)}: unused in these steps, or used under no_grad or in evaluation mode"
        if (share := whole_run.swallowed(steps)) is not None and "swallowed" not in faults:
            rate = whole_run.peak_lr(steps)
            yield f"without fp32 masters, rounding swallows {share:.0%} of the update at a learning rate of {rate:g}"
        if skipped := [str(at) for at, each in enumerate(steps, 1) if each[0].skipped and not each[0].provoked]:
            yield f"overflows made the script skip step {some(skipped, 8)}"
        yield from _other_window(steps)
    yield from sorted(last[0].setup.remarks)


def _other_window(steps: Steps) -> Iterator[str]:
    passes = max((records[0].passes for records in steps), key=len)
    promise = passes[-1].promise if passes else None
    if promise and promise.weight and len(passes) != (count := round(1 / promise.weight)) and count > 1:
        yield f"{promise.by} divides each loss by {count}, though a step has {len(passes)} micro-batches"
    elif promise and len(passes) > 1 and math.isclose(passes[-1].loss.own_weight * len(passes), 1):
        yield f"the script weighs its loss by 1/{len(passes)}, and {promise.by} divides by that count as well"


def gaps(optimizers: list[Steps], last: StepRecord, provoking: bool) -> Iterator[str]:
    yield from sorted(last.setup.not_seen)
    for place in last.weights.waiting:
        yield f"the optimizer from {place}, which did not step; raise --steps if it begins later"
    for steps in optimizers:
        records, own = [record for each in steps for record in each], steps[-1][0]
        for kind in sorted(set().union(*(record.updates.not_judged for record in records))):
            yield f"the update of {kind}, which cannot be repeated in fp32; its gradient was judged"
        if any(group.orthogonalizes for group in own.groups):
            yield "the direction of Muon's update; its size was judged"
        if unseen := sorted(set().union(*(record.unseen for record in records))):
            yield f"the gradient of {some(unseen)}, which the optimizer does not get from a backward pass"
        if edits := [record.edit.factor for record in records if record.edit and not record.skipped]:
            factors = " to ".join(dict.fromkeys(f"{each:.3g}" for each in (min(edits), max(edits))))
            yield f"the script's own changes to the gradients, which multiply their norm by {factors}"
        if whole_run.swallowed(steps) is not None and whole_run.rate_may_rise(steps):
            yield "whether half weights swallow the updates at the rate which the script goes on to reach"
    scaled = [records for steps in optimizers for records in steps if records[0].scaler and records[0].scaler.interval]
    grew = any(records[0].provoked == "growth" and not records[0].skipped for records in scaled)
    overflowed = any(
        x.skipped or any(each.has_injected_inf for each in x.passes) for records in scaled for x in records
    )
    missing = ["a step on which the scale grows"] * (not grew) + ["a step that overflows"] * (not overflowed)
    if scaled and missing:
        yield f"{' and '.join(missing)}, since {'none could be brought on' if provoking else '--no-provoke was given'}"
