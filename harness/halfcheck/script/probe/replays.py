"""Answers the judge's questions about a step by replaying this rank's backward passes in fp32."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from halfcheck.errors import NoReference
from halfcheck.record.kernels import Culprit
from halfcheck.replay import logits, segments
from halfcheck.replay.interface import Peaks, Result
from halfcheck.replay.noise import Noise
from halfcheck.replay.totals import Totals
from halfcheck.script.framework import Shard
from halfcheck.script.messages import ReplayRequest
from halfcheck.script.probe.gathered import Slices
from halfcheck.script.probe.gradient_trace import GradientTrace
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.parallel.joint_tape import needs_other_ranks
from halfcheck.script.probe.parallel.replays import JointReplays
from halfcheck.script.probe.passes import TapedPass, Variant
from halfcheck.script.probe.placed_replays import PlacedReplays
from halfcheck.script.probe.shaking import Shake
from halfcheck.script.probe.shards import Weight
from halfcheck.script.probe.true_fp32 import gpu_of, in_true_fp32
from halfcheck.tape.tape import Tape
from halfcheck.tensors import room, store


@dataclass(frozen=True)
class Replays:
    """The passes of one step, each with the weights for which it counts."""

    passes: dict[TapedPass, set[Weight]]
    names: WeightNames
    trace: GradientTrace
    slices: Slices
    placed: PlacedReplays | None
    joint: JointReplays

    def answer(self, request: ReplayRequest) -> Any:
        """Call the method that the judge has named. It asks all ranks at once."""
        with self.slices.serving():
            return getattr(self, request.method)(*request.args)

    def run(
        self, loss_weights: list[float], noise: Noise | None, scale: float, precision: torch.dtype, shake: Shake | None
    ) -> Result:
        """Return the sketch of the sum of the passes' gradients, each times its loss weight and the scale.

        For the true gradient, `noise` is None and `scale` is 1. With `noise`, the replay simulates rounding. It is then
        given the script's loss scale, which decides what underflows. `precision` is the script's coarsest dtype.
        With `shake`, the result is what another run of the same step might get.
        """
        totals = Totals(noise, precision)

        def add(shard: Shard, gradient: torch.Tensor) -> None:
            totals.add_sketch(self.names[shard.weight], gradient.real.float(), shard.start, shard.shape.numel())

        by_origin = dict(zip(origins_of(self.passes), loss_weights, strict=True))
        variant = Variant(rewrite=_meeting_kinks_anew, read=partial(shake.of, names=self.names)) if shake else None
        losses = {origin: origin.loss.value for origin, loss_weight in by_origin.items() if loss_weight}
        for index, (taped, weights) in enumerate(self.passes.items()):
            if loss_weight := by_origin[taped.origin]:
                with in_true_fp32(taped):
                    errors = noise and noise.named(index)
                    losses[taped] = taped.replay(weights, loss_weight * scale, errors, add, variant)
        loss = sum(loss_weight * losses[origin] for origin, loss_weight in by_origin.items() if loss_weight)
        is_kinked = any(taped.is_kinked for taped in self.passes)
        return Result(
            gradients=totals.over(),
            loss=loss,
            buffers={},
            half_buffers=set(),
            dtypes=set(),
            kinked=is_kinked,
            rerouted=False,
            sketched=True,
        )

    def together(self, method: str, *args: Any) -> Any:
        """Call a method of `joint`."""
        return getattr(self.joint, method)(*args)

    def about_rounding(self, method: str, *args: Any) -> Any:
        """Call a method of `placed`. A failure is returned, since the verdict does not depend on it."""
        try:
            return getattr(self.placed, method)(*args)
        except NoReference as error:
            return error

    def peaks(self) -> Peaks:
        """Return the largest magnitudes in the passes, which tell whether an overflow was bound to happen."""
        peaks = []
        for taped in self.passes:
            with in_true_fp32(taped):
                peaks.append(taped.peaks())
        return Peaks(max((peak.forward for peak in peaks), default=0), sum(peak.backward for peak in peaks))

    def culprit(self) -> Culprit | None:
        """Return where the gradient of a traced step goes wrong. Each rank replays all passes, to keep in step."""
        culprits = []
        for taped in self.passes:
            with in_true_fp32(taped):
                culprits.append(self.trace.culprit(taped))
        return next(filter(None, culprits), None)

    def unfaithful(self) -> list[str]:
        """Return the lines of the passes whose replays do not give the loss that the script had."""
        return [taped.source_line for taped in self.passes if not taped.is_faithful]


def require_room(passes: Iterable[TapedPass]) -> None:
    """Raise NoReference, with what would fit, if the replay of a pass is sure to run out of memory."""
    for taped in passes:
        tape = replace(logits.in_chunks(taped.tape), is_joint=needs_other_ranks(taped))
        activations, weight = segments.least_memory(tape)
        if activations + weight <= segments.WHOLE_BYTES:
            continue
        free = room.free_memory_on(gpu_of(taped) or store.CPU)
        if activations + weight > free:
            share = max(free - weight, 0) / max(activations, 1)
            remedy = f"micro-batches of at most {share:.0%} of this size" if share >= 0.01 else "a narrower model"
            raise NoReference(
                f"replaying the pass at {taped.source_line} in fp32 needs at least "
                f"{(activations + weight) / room.GIB:.1f} GiB, and {free / room.GIB:.1f} GiB are free. That is no "
                f"fault of the script. What would fit: {remedy}"
            )


def _meeting_kinks_anew(tape: Tape) -> Tape:
    return replace(tape, confirmed=False)


def origins_of(passes: Iterable[TapedPass]) -> list[TapedPass]:
    return list(dict.fromkeys(taped.origin for taped in passes))
