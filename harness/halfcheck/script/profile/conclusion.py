"""Joins what the profiler has measured with what the judged steps have recorded."""

from dataclasses import replace

from halfcheck.judge.half_weights import Steps
from halfcheck.record.kernels import Fp8Cast
from halfcheck.report.profile import Profile
from halfcheck.script.evidence import loop_of
from halfcheck.script.profile import proportion, state
from halfcheck.script.profile.profiler import Profiler


def conclude(profiler: Profiler, optimizers: list[Steps], as_format: str | None) -> Profile:
    gradients = [
        replace(each, proportion=proportion.describe(profiler.errors[number], each.distance.worst_tensor))
        for number, each in profiler.gradients.items()
    ]
    loops = [loop_of(record) for steps in optimizers for records in steps for record in records]
    casts: dict[tuple[str, bool], Fp8Cast] = {}
    for cast in sorted((cast for loop in loops for cast in loop.fp8_casts), key=lambda cast: cast.error):
        casts[cast.place, cast.in_backward] = cast
    return Profile(
        as_format=as_format,
        is_autocast_forced=any(loop.setup.is_autocast_forced for loop in loops),
        is_compiled=any(loop.graphs for loop in loops),
        gradients=gradients,
        overflow=profiler.overflow,
        state=[tensor for steps in optimizers for tensor in state.describe(steps)],
        fp8_casts=list(casts.values()),
    )
