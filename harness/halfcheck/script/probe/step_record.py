"""Turns a finished step into the plain data that is sent to the judge, with names in place of tensors."""

from halfcheck.record.step import BackwardPass, Clip, ParamGroup, Setup, StepRecord
from halfcheck.script.probe import distributed
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.optimizers import OptimizerRegistry, learning_rate
from halfcheck.script.probe.scalers import ScalerRegistry
from halfcheck.script.probe.step import OptimizerStep
from halfcheck.script.probe.usage import UsageTracker
from halfcheck.spec.precision import name_of


def build_record(
    step: OptimizerStep,
    *,
    setup: Setup,
    names: WeightNames,
    usage: UsageTracker,
    optimizers: OptimizerRegistry,
    frameworks: Frameworks,
    scalers: ScalerRegistry,
    says_skipped: bool | None,
) -> StepRecord:
    """Describe a step that has just ended. `says_skipped` is the framework's own word on it, if it gives one."""
    window = step.window
    snapshot = step.snapshot
    tracked = step.tracked
    engine = step.engine
    assert tracked.number is not None

    groups = [
        ParamGroup(
            names=[names[shard.weight] for tensor in group["params"] for shard in step.params.get(tensor, ())],
            lr=learning_rate(group),
            peak_lr=tracked.peak_lr(index, group),
            first_lr=tracked.first_lr(index),
            settings=frameworks.settings(step.optimizer, group),
            orthogonalizes=frameworks.orthogonalizes(step.optimizer, group),
        )
        for index, group in enumerate(step.groups)
    ]
    passes = [
        BackwardPass(
            place=taped.source_line,
            loss=taped.loss,
            promise=taped.promise,
            has_injected_inf=taped.injected_into in weights,
            reentrant=taped.reentrant,
        )
        for taped, weights in window.passes.items()
    ]
    if any(group.settings for group in groups):
        for name, count, expected in snapshot.overcounted():
            step.update_results.wrong.append(("step_count", name, f"its step count is {count}, not {expected}"))

    leaves = dict.fromkeys(leaf for taped in (*window.discarded, *window.passes) for leaf in taped.leaves.values())
    working_weights = [leaf.value for leaf in leaves if any(weight in step.shapes for weight in leaf.weights)]
    devices = [tensor.device.type for tensor in (*working_weights, *step.params)]
    waiting = optimizers.yet_to_step(names, usage.reached)
    has_other_ranks = distributed.world_size() > 1
    return StepRecord(
        rank=distributed.rank(),
        ranks=distributed.world_size(),
        device=devices[0] if devices else "cpu",
        optimizer=tracked.number,
        kind=type(step.optimizer).__name__,
        created_at=tracked.created_at,
        place=step.source_line,
        groups=groups,
        shapes={names[weight]: shape for weight, shape in step.shapes.items()},
        computed_in={name_of(dtype) for taped in window.passes for dtype in taped.dtypes},
        working_dtypes={name_of(weight.dtype) for weight in working_weights},
        master_dtypes={name_of(tensor.dtype) for tensor in step.params},
        setup=setup,
        weights=usage.describe(step.shapes, window.unseen, optimizers.owned_weights(), waiting),
        passes=passes,
        gradients=snapshot.split_by_shard({tensor: window.gradients.get(tensor) for tensor in step.params}),
        unseen={names[weight] for weight in window.unseen},
        managed=engine is not None,
        clips=[Clip("", engine.clip_norm, by_value=False)] if engine and engine.clip_norm else window.clips,
        loaded=bool(engine and engine.loaded),
        not_loaded=engine.not_loaded if engine else [],
        reported_norm=engine.grad_norm() if engine else None,
        peak_rates=engine.peak_rates if engine else [],
        left_over={names[weight]: line for weight, line in window.left_over.items()},
        discarded=[taped.source_line for taped in window.lost_micro_batches(set(usage.reached))],
        edit=window.edit,
        unscaled=window.unscaled,
        scale_was_read=scalers.scale_read_since_backward,
        scaler=step.scaler_state,
        next_scale=tracked.scaler.read().scale if tracked.scaler else None,
        provoked=tracked.provoke,
        skipped=step.was_skipped,
        says_skipped=says_skipped,
        changed=next(snapshot.changes(), None),
        spoiled=next(snapshot.non_finite(), None),
        started_at=snapshot.digests_before() if has_other_ranks else {},
        digests=snapshot.digests_now() if has_other_ranks else {},
        working_digests=snapshot.working_digests(leaves),
        stale=snapshot.stale_weights(leaves, tracked.last_step),
        dummy_step=snapshot.dummy_step if engine and tracked.last_step < 0 else None,
        updates=step.update_results,
        moves=snapshot.split_by_shard(step.muon_updates),
    )
