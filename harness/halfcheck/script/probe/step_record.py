"""Turns a finished step into the plain data that is sent to the judge, with names in place of tensors."""

from collections import defaultdict
from dataclasses import dataclass, replace

from halfcheck.record.loop import Loop, Setup
from halfcheck.record.passes import BackwardPass
from halfcheck.record.step import (
    Checkpoint,
    EarlyChange,
    Gradients,
    LossScale,
    OptimizerInfo,
    ParamGroup,
    Precision,
    Schedule,
    StaleWeight,
    StepRecord,
    Update,
    Weights,
)
from halfcheck.record.summaries import StepSummaries
from halfcheck.script.probe import distributed
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.optimizers import learning_rate
from halfcheck.script.probe.replays import origins_of
from halfcheck.script.probe.shards import Weight
from halfcheck.script.probe.step import OptimizerStep
from halfcheck.spec.precision import name_of
from halfcheck.spec.state_kinds import MASTER, STEP_COUNT


@dataclass(frozen=True, kw_only=True)
class RecordBuilder:
    """Describes one step that has just ended. Each method makes one part of the record."""

    step: OptimizerStep
    setup: Setup
    names: WeightNames
    frameworks: Frameworks
    loop: Loop
    owned: set[Weight]
    """The weights that any optimizer updates."""

    def build(self, reported_skipped: bool | None) -> StepRecord:
        """`reported_skipped` is the framework's own word on the step, if it gives one."""
        step, engine = self.step, self.step.engine
        optimizer, precision = self._optimizer(), self._precision()
        return StepRecord(
            number=step.tracked.steps,
            rank=distributed.rank(),
            ranks=distributed.world_size(),
            optimizer=optimizer,
            passes=self._passes(),
            precision=precision,
            weights=self._weights(precision),
            gradients=self._gradients(),
            update=self._update(optimizer, reported_skipped),
            state_digests=step.digester.finish(step.received),
            scale=self._scale(),
            schedule=Schedule(
                rates=[learning_rate(group) for group in step.groups], peak_rates=engine.peak_rates if engine else []
            ),
            early_changes=[EarlyChange(STEP_COUNT, name, 1, True)] if (name := self._dummy_step()) else None,
            checkpoint=Checkpoint(not_loaded=engine.not_loaded) if engine and engine.loaded else None,
            loop=self.loop,
            summaries=self._summaries(),
        )

    def _optimizer(self) -> OptimizerInfo:
        step, tracked = self.step, self.step.tracked
        assert tracked.number is not None
        groups = [
            ParamGroup(
                names=[self.names[shard.weight] for tensor in group["params"] for shard in step.params.get(tensor, ())],
                settings=self.frameworks.settings(step.optimizer, group),
                peak_lr=tracked.peak_lr(index, group),
                first_lr=tracked.first_lr(index),
                orthogonalizes=self.frameworks.orthogonalizes(step.optimizer, group),
            )
            for index, group in enumerate(step.groups)
        ]
        kind = "" if step.by_hand else type(step.optimizer).__name__
        return OptimizerInfo(number=tracked.number, kind=kind, created_at=tracked.created_at, groups=groups)

    def _passes(self) -> list[BackwardPass]:
        window = self.step.window
        passes = []
        for origin in origins_of(window.passes):
            parts = {taped: weights for taped, weights in window.passes.items() if taped.origin is origin}
            passes.append(
                BackwardPass(
                    place=origin.source_line,
                    loss=origin.loss,
                    promise=origin.promise,
                    has_injected_inf=any(taped.injected_into in weights for taped, weights in parts.items()),
                    unscalings=[each for taped in parts for each in window.unscalings.get(taped, ())],
                    cache_error=max(taped.cache_error for taped in parts),
                    data=[checksum for taped in parts for checksum in taped.data],
                )
            )
        return passes

    def _precision(self) -> Precision:
        step = self.step
        working = defaultdict(set)
        for leaf in self.step.window.leaves:
            for weight in step.shapes.keys() & leaf.weights:
                working[self.names[weight]].add(name_of(leaf.contents.dtype))
        return Precision(
            computed_in={name_of(dtype) for taped in step.window.passes for dtype in taped.dtypes},
            working=dict(working),
            state={(MASTER, step.snapshot.name_of(tensor)): name_of(tensor.dtype) for tensor in step.params},
            rounded_buffers=sorted(self.setup.rounded),
        )

    def _weights(self, precision: Precision) -> Weights:
        step, snapshot = self.step, self.step.snapshot
        has_other_ranks = distributed.world_size() > 1
        stale = [
            StaleWeight(name, " or ".join(sorted(precision.working[name])), bool(self._dummy_step()))
            for name in snapshot.stale_weights()
        ]
        return Weights(
            shapes={self.names[weight]: shape for weight, shape in step.shapes.items()},
            digests_before=snapshot.digests_before() if has_other_ranks else {},
            digests=snapshot.digests_now() if has_other_ranks else {},
            copy_digests=snapshot.working_digests,
            stale=stale,
        )

    def _gradients(self) -> Gradients:
        step, window = self.step, self.step.window
        edited = {
            tensor: step.received[tensor].times(1 / factor) if factor > 0 else None
            for tensor, factor in window.clipped_by.items()
            if tensor in step.received
        }
        return Gradients(
            observed=True,
            sketches=step.snapshot.split_by_shard({tensor: window.gradients.get(tensor) for tensor in step.params}),
            edited=step.snapshot.split_by_shard(edited) if self.loop.has_exchanges else {},
            unseen={self.names[weight] for weight in window.not_replayable},
            reported_norm=step.engine.grad_norm() if step.engine else None,
        )

    def _update(self, optimizer: OptimizerInfo, reported_skipped: bool | None) -> Update:
        """Complete what `updates.py` has measured with what the snapshot shows."""
        step, snapshot = self.step, self.step.snapshot
        change = next(snapshot.changes(), None)
        # Only an optimizer whose rule is known is sure to count one step at a time.
        has_known_rule = any(group.settings for group in optimizer.groups)
        return replace(
            step.measured,
            skipped=step.was_skipped,
            reported_skipped=reported_skipped,
            first_change=change,
            first_non_finite=next(snapshot.non_finite(), None),
            wrong_counts=list(snapshot.overcounted()) if has_known_rule else [],
            visible={change.weight} if change and change.kind == MASTER else set(),
            orthogonalized=step.orthogonalized.moves,
        )

    def _scale(self) -> LossScale:
        state, scaler = self.step.scaler_state, self.step.tracked.scaler
        return (
            LossScale(before=state.scale, after=scaler.read().scale, state=state) if state and scaler else LossScale()
        )

    def _summaries(self) -> StepSummaries | None:
        step, summarizer = self.step, self.step.summarizer
        if not summarizer:
            return None
        if step.by_hand:
            summarizer.note_gradients_of(step.window)
        frozen = summarizer.frozen_weights(self.frameworks, self.owned) if step.tracked.steps == 1 else {}
        return summarizer.finish(step.groups, [origin.inputs for origin in origins_of(step.window.passes)], frozen)

    def _dummy_step(self) -> str | None:
        """Return a weight whose state shows that an engine has stepped on a zero gradient before training began."""
        return self.step.snapshot.dummy_step if self.step.engine and self.step.tracked.steps == 1 else None
