"""The lines under "What halfcheck saw"."""

import math
from collections import Counter
from collections.abc import Iterator

from halfcheck.judge.half_weights import Steps
from halfcheck.judge.objective import hand_weight
from halfcheck.record.loop import Clip, Loop
from halfcheck.record.step import StepRecord
from halfcheck.script.description import mesh, objective, schedule
from halfcheck.script.evidence import loop_of
from halfcheck.spec.objective import is_same_factor
from halfcheck.spec.precision import coarsest
from halfcheck.words import some


def lines(optimizers: list[Steps], last: StepRecord) -> dict[str, str]:
    """Return the text for each label. Where optimizers differ, each has its own numbered part."""
    loop = loop_of(last)
    found = {
        "framework": " over ".join(loop.setup.frameworks.values()) or "plain PyTorch",
        "ranks": f"{last.ranks} on {loop.device}",
    }
    if shared := mesh.describe(last):
        found["mesh"] = shared
    parts = [dict(_of_optimizer(steps)) for steps in optimizers]
    for label in dict.fromkeys(label for part in parts for label in part):
        texts = {number: part[label] for number, part in enumerate(parts, 1) if label in part}
        if len(parts) == 1 or (len(set(texts.values())) == 1 and label != "optimizer"):
            found[label] = next(iter(texts.values()))
        else:
            found[label] = "; ".join(f"({number}) {text}" for number, text in texts.items())
    return found


def _of_optimizer(steps: Steps) -> Iterator[tuple[str, str]]:
    own = [records[0] for records in steps]
    yield "precision", _precision(own)
    yield "loop", f"steps at {some(dict.fromkeys(loop_of(record).place for record in own))}"
    if places := dict.fromkeys(graph.place for record in own for graph in loop_of(record).graphs):
        yield "compiled", f"by torch.compile, at {some(places)}"
    counts = Counter(len(record.passes) for record in own)
    yield "accumulation", "none" if max(counts) < 2 else f"{' or '.join(map(str, counts))} backward passes a step"
    clips = [clip for record in own if not loop_of(record).provoked for clip in loop_of(record).clips]
    clips = [clip for clip in clips if clip.limit < math.inf]  # the others only measure
    is_edited = any(loop_of(record).edit or loop_of(record).by_hand for record in own)
    yield "clipping", some(dict.fromkeys(map(_clip, clips))) or ("none by torch's functions" if is_edited else "none")
    yield "optimizer", _optimizer(own)
    candidates = sorted((records for records in steps if records[0].passes), key=lambda each: not each[0].is_natural)
    if with_passes := next(iter(candidates), None):
        factors = [hand_weight(record) for record in own if record.is_natural]
        is_steady = len(factors) > 1 and all(is_same_factor(factor, factors[0]) for factor in factors)
        yield "objective", objective.describe(with_passes, is_steady)
    if course := schedule.describe(own):
        yield "schedule", course
    if provoked := " and ".join(_provoked(steps, loop_of(own[0]))):
        yield "provoked", provoked.removesuffix(",")


def _optimizer(own: list[StepRecord]) -> str:
    record = own[-1]
    size = sum(shape.numel() for shape in record.weights.shapes.values())
    if loop_of(record).by_hand:
        return f"the script updates {size:,} parameters in a way of its own"
    text = f"{record.optimizer.kind} from {record.optimizer.created_at}, {size:,} parameters"
    if rates := some(dict.fromkeys(f"{rate:.3g}" for rate in record.schedule.rates if rate is not None)):
        text += f", learning rate {rates}"
        if record.schedule.rates != own[0].schedule.rates:
            text += f" on step {record.number}"
    return text


def _provoked(steps: Steps, first: Loop) -> Iterator[str]:
    if repeats := [str(records[0].number) for records in steps if loop_of(records[0]).repetition]:
        yield f"an earlier gradient, to test the scale's effect, on step {some(repeats)}"
    for records in steps:
        loop, number = loop_of(records[0]), records[0].number
        if any(each.was_injected for record in records for each in loop_of(record).dropped_overflows):
            yield f"an overflow before step {number}, whose step the script left out"
        if loop.provoked == "growth":
            unclipped = ", without clipping," if first.clips and not loop.clips else ""
            yield f"a growth of the scale on step {number}{unclipped}"
        if any(record.has_injected_inf for record in records):
            yield f"{'a NaN' if loop.provoked == 'nan' else 'an overflow'} on step {number}"


def _precision(records: list[StepRecord]) -> str:
    computed = {name for record in records for name in record.precision.computed_in}
    working = {name for record in records for dtypes in record.precision.working.values() for name in dtypes}
    masters = set(records[-1].precision.state.values())
    text = f"{_joined(computed & {'fp16', 'bf16'} or computed)} compute, " if computed else ""
    text += f"{_joined(working or masters)} weights"
    if coarsest(working) != "fp32":
        text += " with fp32 masters" if coarsest(masters) == "fp32" else " without masters"
    if fp8 := {cast.dtype for record in records for cast in loop_of(record).fp8_casts}:
        text += f", casts to {_joined(fp8)}"
    if kinds := loop_of(records[-1]).setup.tf32:
        text += f", TF32 allowed in {_joined(kinds)}"
    if scaler := records[0].scale.state:
        text += f", {'a dynamic' if scaler.interval else 'a fixed'} loss scale of {scaler.scale:g}"
    elif "fp16" in computed:
        text += ", no loss scaler"
    return text


def _joined(dtypes: set[str]) -> str:
    return " and ".join(sorted(dtypes))


def _clip(clip: Clip) -> str:
    text = f"by {'value' if clip.by_value else 'norm'} at {clip.limit:g}"
    if clip.scale != 1 and clip.may_allow_for_scale:
        text += f" under a scale of {clip.scale:g}"
    return f"{text} ({clip.place})" if clip.place else text
