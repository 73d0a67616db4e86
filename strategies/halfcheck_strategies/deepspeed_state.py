"""Reads whole masters, moments and the scale out of each of DeepSpeed's optimizer wrappers."""

from typing import Any

import torch
import torch.distributed as dist
from deepspeed.ops.adam import FusedAdam
from deepspeed.utils import safe_get_local_fp32_param, safe_get_local_optimizer_state

from halfcheck import State

Slots = dict[str, Any]
Found = dict[torch.Tensor, tuple[torch.Tensor, Slots]]  # each weight's master and optimizer state


def grad_scaler(engine: Any) -> torch.amp.GradScaler | None:
    """Return the scaler of torch_autocast mode."""
    stage0 = getattr(engine, "torch_autocast_z0_gradscaler", None)
    return stage0 or getattr(engine.optimizer, "torch_autocast_gradscaler", None)


def read(engine: Any, parameters: dict[str, torch.Tensor], skipped: bool) -> State:
    wrapper = engine.optimizer
    inner = getattr(wrapper, "optimizer", wrapper)
    if engine.zero_optimization() or hasattr(wrapper, "bf16_groups"):  # BF16_Optimizer shards at stage 0 too
        found = _sharded(engine, inner, list(parameters.values()))
    elif wrapper is inner:
        found = {weight: (weight, _slots(inner, weight)) for weight in parameters.values()}
    else:
        found = _stage0(wrapper, inner)
    return State(
        masters={name: found[weight][0] for name, weight in parameters.items()},
        optimizer={name: found[weight][1] for name, weight in parameters.items()},
        lrs=[group["lr"] for group in inner.param_groups],
        scale=_scale(engine),
        skipped=skipped,
        grad_norm=engine.get_global_grad_norm(),
    )


def _slots(inner: Any, master: torch.Tensor) -> Slots:
    """FusedAdam keeps one count for a whole group, in the state of its last parameter with a gradient."""
    slots = inner.state.get(master, {})
    if not isinstance(inner, FusedAdam):
        return slots
    group = next(group["params"] for group in inner.param_groups if any(master is each for each in group["params"]))
    return slots | {"step": max(inner.state.get(each, {}).get("step", 0) for each in group)}


def _scale(engine: Any) -> float | None:
    if scaler := grad_scaler(engine):
        return scaler.get_scale()
    if not engine.fp16_enabled():
        return None
    return getattr(engine.optimizer, "loss_scale_config", engine.optimizer).cur_scale


def _sharded(engine: Any, inner: Any, weights: list[torch.Tensor]) -> Found:
    """Each rank writes its pieces into one table of zeros, so that a single all-reduce gathers it all."""
    # ZeRO steps all of its flat partitions together, so they share their keys and their count.
    slots: Slots = next((state for state in inner.state.values() if state), {})
    moments = sorted(key for key, value in slots.items() if key != "step" and torch.is_tensor(value))
    shapes = [getattr(weight, "ds_shape", weight.shape) for weight in weights]
    sizes = [shape.numel() for shape in shapes]
    stage3 = engine.zero_optimization_stage() == 3
    flats = engine.optimizer.fp32_partitioned_groups_flat if stage3 else inner.param_groups[0]["params"]
    table = torch.zeros(1 + len(moments), sum(sizes), dtype=flats[0].dtype, device=engine.device)
    wholes = table.split(sizes, dim=1)
    for weight, whole in zip(weights, wholes, strict=True):
        start, pieces = _stage3_pieces(weight, moments) if stage3 else _flat_pieces(engine, weight, moments)
        for row, piece in zip(whole, pieces, strict=False):
            place = row[start : start + len(piece)]
            place.copy_(piece.detach()[: len(place)])  # the rest is padding
    dist.all_reduce(table)
    found = {}
    for weight, whole, shape in zip(weights, wholes, shapes, strict=True):
        master, *rest = (row.view(shape) for row in whole)
        found[weight] = (master, dict(zip(moments, rest, strict=True), step=slots.get("step")))
    return found


def _stage3_pieces(weight: torch.Tensor, moments: list[str]) -> tuple[int, list[torch.Tensor]]:
    pieces = [
        safe_get_local_fp32_param(weight),
        *(safe_get_local_optimizer_state(weight, key) for key in moments),
    ]
    return dist.get_rank() * len(pieces[0]), pieces


def _flat_pieces(engine: Any, weight: torch.Tensor, moments: list[str]) -> tuple[int, list[torch.Tensor]]:
    """Find this rank's pieces by where the weight lies in its group's flat buffer.

    DeepSpeed's safe_get_full_* helpers raise for the moments of every group after the first, and give
    another weight's values under round_robin_gradients.
    """
    wrapper, inner = engine.optimizer, engine.optimizer.optimizer
    groups = getattr(wrapper, "bit16_groups", None) or wrapper.bf16_groups
    index = next(index for index, group in enumerate(groups) if any(weight is each for each in group))
    flat = inner.param_groups[index]["params"][0]
    start = int(weight.storage_offset()) - dist.get_rank() * len(flat)  # from the start of this rank's partition
    own = slice(max(start, 0), max(start + weight.numel(), 0))
    return max(-start, 0), [each[own] for each in (flat, *(inner.state[flat][key] for key in moments))]


def _stage0(wrapper: Any, inner: Any) -> Found:
    if hasattr(wrapper, "fp32_groups"):  # FP16_UnfusedOptimizer
        groups = zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)
        pairs = (pair for weights, masters in groups for pair in zip(weights, masters, strict=True))
        return {weight: (master, _slots(inner, master)) for weight, master in pairs}
    found = {}
    for weights, flat in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat, strict=True):  # FP16_Optimizer
        start = 0
        for weight in weights:
            part, start = slice(start, start + weight.numel()), start + weight.numel()
            slots = {k: v if k == "step" else v[part].view_as(weight) for k, v in inner.state.get(flat, {}).items()}
            found[weight] = (flat[part].view_as(weight), slots)
    return found
