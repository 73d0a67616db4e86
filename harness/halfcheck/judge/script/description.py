"""Says what a script was seen to do: its setup, its author's choices, and what was not judged."""

import math
from collections import Counter
from collections.abc import Iterator

from halfcheck.judge.script import objective, whole_run
from halfcheck.judge.script.facts import precision_of, some
from halfcheck.judge.script.whole_run import Steps
from halfcheck.trace.events import Clip, StepRecord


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
        if any(each.poisoned for record in records for each in record.passes):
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


def choices(optimizers: list[Steps], last: list[StepRecord]) -> Iterator[str]:
    """Yield what could be a mistake, but is the author's to decide."""
    reached = set().union(*(record.weights.reached for record in last))
    if unheld := sorted(last[0].weights.unheld):
        yield f"only some of the weights are trained: no optimizer holds {some(unheld)}"
    for steps in optimizers:
        record = steps[-1][0]
        if idle := [name for name in record.shapes if name not in reached]:
            yield f"unused, or used only without a gradient, in the judged steps: {some(idle)}"
        if (share := whole_run.swallowed(steps)) is not None:
            yield f"without fp32 masters, rounding swallows {share:.0%} of the update of {record.kind}"
        if skipped := [str(at) for at, each in enumerate(steps, 1) if each[0].skipped and not each[0].provoked]:
            yield f"overflows made the script skip step {some(skipped, 8)}"
    for place in sorted(last[0].setup.idle_clips):
        yield f"the clipping at {place} has found no gradient that a step had yet to use"


def gaps(optimizers: list[Steps], last: StepRecord, provoking: bool) -> Iterator[str]:
    yield from sorted(last.setup.not_seen)
    if last.weights.waiting:
        yield "an optimizer whose weights get a gradient, but which did not step"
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
        if whole_run.swallowed(steps) is not None and whole_run.still_warming_up(steps):
            yield "whether half weights swallow the updates once the learning rate has stopped rising"
    scaled = [records for steps in optimizers for records in steps if records[0].scaler and records[0].scaler.interval]
    grew = any(records[0].provoked == "growth" and not records[0].skipped for records in scaled)
    overflowed = any(records[0].skipped for records in scaled)
    missing = ["a step on which the scale grows"] * (not grew) + ["an overflow"] * (not overflowed)
    if scaled and missing:
        yield " and ".join(missing) + ("" if provoking else ", since --no-provoke was given")
