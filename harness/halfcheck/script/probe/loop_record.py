"""Describes what the script's own loop did around a step, which is the part of a record that only the probe has."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

from halfcheck import torch_internals
from halfcheck.processes import devices
from halfcheck.record.loop import REPEATS, Clip, Loop, Setup
from halfcheck.record.scaling import DroppedOverflow
from halfcheck.script.probe import causal_targets, distributed, evaluation_mode, schedules
from halfcheck.script.probe.backward_trials import BackwardTrials
from halfcheck.script.probe.doubts import Doubts
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.function_trials import FunctionTrials
from halfcheck.script.probe.gradients import GradientTracker
from halfcheck.script.probe.hook_trials import HookTrials
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.optimizers import OptimizerRegistry
from halfcheck.script.probe.parallel import dtensors
from halfcheck.script.probe.parallel.joint_tape import needs_other_ranks, untried_kernels
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.recomputation import CheckpointWrappers
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.repetition import RepeatedGradient
from halfcheck.script.probe.scalers import GradScalerReader, ScalerRegistry
from halfcheck.script.probe.step import OptimizerStep
from halfcheck.script.probe.usage import UsageTracker

_describe_hardware = cache(devices.describe)


@dataclass(frozen=True, kw_only=True)
class LoopObserver:
    """Collects from the probe's parts what each has seen since the last step."""

    setup: Setup
    recorder: ScriptRecorder
    frameworks: Frameworks
    optimizers: OptimizerRegistry
    gradients: GradientTracker
    scalers: ScalerRegistry
    trials: HookTrials
    usage: UsageTracker
    names: WeightNames
    doubts: Doubts
    checkpoints: CheckpointWrappers
    schedulers: schedules.Schedulers
    function_trials: FunctionTrials = field(default_factory=FunctionTrials)
    backward_trials: BackwardTrials = field(default_factory=BackwardTrials)

    def loop_of(self, step: OptimizerStep) -> Loop:
        window, engine, names = step.window, step.engine, self.names
        waiting = self.optimizers.yet_to_step(names, self.usage.reached)
        # The masters may be offloaded, so the working weights say where the script computes.
        working = [leaf.contents.device for leaf in window.leaves if step.shapes.keys() & leaf.weights]
        device = next((each.type for each in (*working, *(tensor.device for tensor in step.params))), "cpu")
        reached = set(self.usage.reached)
        divisors = self.frameworks.rank_divisors()
        loop = Loop(
            place=step.source_line,
            seconds=time.monotonic() - step.tracked.step_began,
            device=device,
            hardware=_describe_hardware(device),
            setup=self.setup,
            usage=self.usage.describe(step.shapes, window.not_replayable, self.optimizers.owned_weights(), waiting),
            has_engine=engine is not None,
            by_hand=step.by_hand is not None,
            has_new_optimizer=step.tracked.is_remade and any(step.optimizer.state.values()),
            provoked=step.tracked.provoke,
            doubts={why: {names[each] for each in weights} for why, weights in self.doubts.among(step.shapes).items()},
            clips=[Clip("", engine.clip_norm, by_value=False)] if engine and engine.clip_norm else window.clips,
            edit=window.edit,
            left_over={names[weight]: line for weight, line in window.left_over.items()},
            discarded=[taped.source_line for taped in window.lost_micro_batches(reached)],
            unused=[taped.source_line for taped in window.unused_passes(reached)],
            rank_divisors={names[weight]: divisors[weight] for weight in step.shapes if weight in divisors},
            idle_layers=evaluation_mode.idle_layers(step.shapes.keys() & reached, names),
            recomputations=self.checkpoints.take_findings(names),
            fp8_casts=self.recorder.fp8_casts.take(),
            half_averages=self.recorder.rounding.averages.take(),
            graphs=[graph for taped in window.passes for graph in taped.graphs],
            backward_trials=[] if distributed.rank() else list(self.backward_trials.of(_alone(window.passes))),
        )
        self._add_exchanges(loop, step)
        self._add_scaling(loop, step)
        self._add_schedule(loop, step)
        self._add_targets(loop, step)
        return loop

    def _add_exchanges(self, loop: Loop, step: OptimizerStep) -> None:
        for taped in (each for each in step.window.passes if each.log):
            is_joint = needs_other_ranks(taped)
            loop.has_exchanges |= is_joint or bool(taped.log and (taped.log.has_sent or taped.log.has_received))
            for name in untried_kernels(taped) if is_joint else ():
                self.setup.not_seen.add(f"whether the backward pass of {name} is right, since its pass spans ranks")
        for weight in filter(torch_internals.is_dtensor, step.shapes):
            loop.declared_axes.update(dtensors.axes_of(weight))

    def _add_scaling(self, loop: Loop, step: OptimizerStep) -> None:
        window, tracked = step.window, step.tracked
        loop.unscaled = window.unscaled
        loop.scale_effects, self.scalers.effects = self.scalers.effects, []
        loop.dropped_overflows = [
            DroppedOverflow(taped.source_line, taped.loss.scale, tracked.has_injected_inf)
            for taped in window.dropped_overflows()
        ]
        loop.is_stuck = step.is_stuck
        for taped in list(window.passes)[:1] if step.is_stuck else ():
            loop.dropped_overflows += [
                DroppedOverflow(taped.source_line, taped.loss.scale, tracked.has_injected_inf, was_cleared=False)
            ]
        if step.engine or not isinstance(tracked.scaler, GradScalerReader):
            return
        loop.scaler_updates, tracked.scaler.updates = tracked.scaler.updates, []
        loop.scale_overrides = tracked.scaler.overrides
        for taped in _alone(window.passes)[-1:] if tracked.steps == 1 or tracked.provoke == "repeat_unscaled" else ():
            loop.scale_effects += filter(
                None, [self.function_trials.effect(taped, self.recorder.dataflow.scale_was_read)]
            )
        if tracked.provoke in REPEATS:
            loop.repetition = tracked.repeated.add_run(step.received) if tracked.repeated else None
            return
        scale = max((taped.loss.scale for taped in window.passes), default=1.0)
        is_edited = window.edit is not None and (window.edit.scaled or self.recorder.dataflow.scale_was_read)
        is_clipped = any(clip.scale != 1 and clip.may_allow_for_scale for clip in window.clips)
        is_waiting = self.trials.is_waiting or self.function_trials.is_waiting
        loop.scale_may_matter = scale != 1 and (is_edited or is_clipped or is_waiting or loop.by_hand)
        if step.received and not tracked.provoke:
            is_needed = loop.scale_may_matter
            self.gradients.keeps_large_copies |= is_needed
            tracked.repeated = RepeatedGradient.of_step(self.gradients, scale, step.received) if is_needed else None

    def _add_schedule(self, loop: Loop, step: OptimizerStep) -> None:
        if scheduler := self.schedulers.of(step.optimizer):
            loop.scheduler_position = scheduler.last_epoch
            if step.tracked.steps == 1 and distributed.rank() == 0:
                loop.rate_course = schedules.course_of(scheduler)

    def _add_targets(self, loop: Loop, step: OptimizerStep) -> None:
        last = next(reversed(step.window.passes), None)
        if not last or step.tracked.steps > 1 or distributed.rank():
            return
        if distributed.world_size() == 1 or not last.calls_script:  # the script's code may wait for other ranks
            loop.target_offset = causal_targets.target_offset(last, list(reversed(self.recorder.tokens)))


def _alone(passes: Iterable[TapedPass]) -> list[TapedPass]:
    """Return the passes that this rank can replay without the others."""
    return [taped for taped in passes if not needs_other_ranks(taped)]
