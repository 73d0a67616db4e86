"""One optimizer step of a script on one rank, from the outermost call that begins it to that call's end."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from halfcheck.record.step import Clip, ParamGroup, ScalerState, StepRecord, Updates
from halfcheck.script.probe import places, updates, window
from halfcheck.script.probe.held import Snapshot, weights_in
from halfcheck.script.probe.optimizers import Tracked, rate
from halfcheck.script.probe.window import Window
from halfcheck.spec.precision import name_of
from halfcheck.tensors.store import LazyTensor, TensorFile
from halfcheck.tensors.values import local, same, wide

if TYPE_CHECKING:
    from halfcheck.script.probe.watcher import Watcher


def rank_and_ranks() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Step:
    def __init__(self, watcher: "Watcher", optimizer: Optimizer, tracked: Tracked) -> None:
        self._watcher, self._frameworks, self._optimizer, self.tracked = watcher, watcher.frameworks, optimizer, tracked
        self.engine = self._frameworks.engine(optimizer)
        held = watcher.held_by(optimizer, self.engine).items()
        self.held = {x: pieces for x, pieces in held if self.engine or x.requires_grad or x.grad is not None}
        self.shapes = weights_in(self.held)
        watcher.names.learn(self.shapes)
        self.window = Window()
        self.scaler_state: ScalerState | None = None
        self.innermost: list[updates.Receipt] | None = None
        """The receipts of the optimizer that was called last. None if no optimizer has been called."""
        self._place, self._updates, self._found_inf = places.place(), Updates(), False
        self._snapshot = Snapshot(self.held, partial(self._frameworks.state, optimizer), watcher.names)
        self._moves: dict[torch.Tensor, LazyTensor] = {}
        self._groups = [(group, dict(group)) for group in optimizer.param_groups]
        self._collect()

    def receive(self, optimizer: Optimizer, kwargs: dict[str, Any]) -> list[updates.Receipt]:
        """Note what an optimizer is given, just before its `step` with these arguments updates the weights."""
        self._collect()
        self._found_inf |= bool(getattr(optimizer, "found_inf", None))
        fused_scale = getattr(optimizer, "grad_scale", None)
        factor, receipts, file = self._frameworks.gradient_factor(optimizer, kwargs), [], TensorFile()
        factor /= 1.0 if fused_scale is None else float(fused_scale)
        self.window.unscaled |= fused_scale is not None
        for group in optimizer.param_groups:
            settings, own = self._frameworks.settings(optimizer, group), dict(group)
            index = next((at for at, (each, _) in enumerate(self._groups) if each is group), len(self._groups))
            for tensor in (each for each in group["params"] if each.grad is not None and each in self.held):
                gradient = file.copy(wide(local(tensor.grad)) * factor)
                state = updates.copy_of(self._frameworks.state(optimizer, tensor), file)
                weight, peak = self._snapshot.masters[tensor], self.tracked.peak_lr(index, group)
                weight = weight if same(weight, local(tensor)) else file.copy(local(tensor))
                receipts.append(updates.Receipt(tensor, weight, gradient, state, own, settings, peak))
                if self.engine:
                    self.window.gradients[tensor] = gradient
                elif factor != 1 and (unclipped := self.window.gradients.get(tensor)) is not None:
                    self.window.gradients[tensor] = file.copy(wide(unclipped) * factor)
        return receipts

    def updated(self, optimizer: Optimizer, step: Callable[..., Any], receipts: list[updates.Receipt]) -> None:
        """Check what the optimizer has made of these receipts."""
        file = TensorFile()
        for receipt in () if self._found_inf else receipts:
            tensor, group = receipt.master, receipt.group
            if not self._frameworks.orthogonalizes(optimizer, group):
                state = self._frameworks.state(optimizer, tensor)
                updates.check(optimizer, step, receipt, state, self._snapshot.name(tensor), self._updates)
                continue
            if group["lr"]:
                decayed = wide(receipt.weight) * (1 - group["lr"] * group.get("weight_decay", 0))
                self._moves[tensor] = file.copy((decayed - local(tensor)) / group["lr"])
            if self.engine and tensor.dim() < 2:  # what it was given is the update already
                self.window.unseen.update(piece.weight for piece in self.held[tensor])

    def record(self, number: int) -> StepRecord:
        watcher, names, window, snapshot = self._watcher, self._watcher.names, self.window, self._snapshot
        (rank, ranks), passes, groups = rank_and_ranks(), window.passes, list(self._describe_groups())
        engine, scaler = self.engine, self.tracked.scaler
        leaves = dict.fromkeys(leaf for each in (*window.cleared, *passes) for leaf in each.leaves.values())
        own = [leaf.value for leaf in leaves if any(piece.weight in self.shapes for piece in leaf.pieces)]
        stale, working_digests = snapshot.compare_with(leaves, self.tracked.last_step)
        if any(group.settings for group in groups):
            self._updates.wrong += [("step_count", *each) for each in snapshot.overcounted()]
        return StepRecord(
            rank=rank,
            ranks=ranks,
            device=next((device.type for device in [*(x.device for x in own), *(x.device for x in self.held)]), "cpu"),
            optimizer=number,
            kind=type(self._optimizer).__name__,
            created_at=self.tracked.created_at,
            place=self._place,
            groups=groups,
            shapes={names[weight]: shape for weight, shape in self.shapes.items()},
            computed_in={name_of(dtype) for each in passes for dtype in each.dtypes},
            working_dtypes={name_of(value.dtype) for value in own},
            master_dtypes={name_of(tensor.dtype) for tensor in self.held},
            setup=watcher.setup,
            weights=watcher.usage.record(self.shapes, window.unseen, watcher.all_held(), watcher.waiting(), names),
            passes=[each.record(weights) for each, weights in passes.items()],
            gradients=snapshot.by_span({tensor: window.gradients.get(tensor) for tensor in self.held}),
            unseen={names[weight] for weight in window.unseen},
            managed=engine is not None,
            clips=[Clip("", engine.clip_norm, False)] if engine and engine.clip_norm else window.clips,
            loaded=bool(engine and engine.loaded),
            not_loaded=engine.not_loaded if engine else [],
            reported_norm=engine.grad_norm() if engine else None,
            peak_rates=engine.peak_rates if engine else [],
            left_over={names[weight]: place for weight, place in window.left_over.items()},
            discarded=[each.place for each in window.lost_micro_batches(set(watcher.usage.reached))],
            edit=window.edit,
            unscaled=window.unscaled,
            scale_was_read="pass" in watcher.scale_read_since,
            scaler=self.scaler_state,
            next_scale=scaler.read().scale if scaler else None,
            provoked=self.tracked.provoke,
            skipped=self._found_inf or self.innermost is None,
            changed=next(snapshot.changes(), None),
            spoiled=next(snapshot.not_finite(), None),
            started_at=snapshot.master_digests(before=True) if ranks > 1 else {},
            digests=snapshot.master_digests(before=False) if ranks > 1 else {},
            working_digests=working_digests,
            stale=stale,
            dummy_step=snapshot.dummy_step if engine and self.tracked.last_step < 0 else None,
            updates=self._updates,
            moves=snapshot.by_span(self._moves),
        )

    def _collect(self) -> None:
        """Find out what has led up to this step. A closure may add to that, so the last call counts."""
        watcher = self._watcher
        if self.engine:
            self.window.passes = {each: set(self.shapes) for each in self.tracked.passes}
        else:
            watcher.look()
            self.window = window.from_ledger(watcher.ledger, self.held, id(self.tracked), watcher.all_held())

    def _describe_groups(self) -> Iterator[ParamGroup]:
        for index, (_, group) in enumerate(self._groups):
            weights = [piece.weight for tensor in group["params"] for piece in self.held.get(tensor, ())]
            yield ParamGroup(
                [self._watcher.names[weight] for weight in weights],
                rate(group),
                self.tracked.peak_lr(index, group),
                self.tracked.first_lr(index),
                self._frameworks.settings(self._optimizer, group),
                self._frameworks.orthogonalizes(self._optimizer, group),
            )
