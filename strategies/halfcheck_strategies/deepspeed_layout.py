"""Where each of DeepSpeed's optimizer wrappers keeps its masters, its moments and its scale."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, chain
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.ops.adam import FusedAdam

from halfcheck import Piece

Masters = dict[torch.Tensor, list[Piece]]


def inner_optimizer(engine: Any) -> Any:
    return getattr(engine.optimizer, "optimizer", engine.optimizer)


def is_sharded(engine: Any) -> bool:
    """BF16_Optimizer shards at stage 0 too."""
    return engine.zero_optimization() or hasattr(engine.optimizer, "bf16_groups")


def masters(engine: Any) -> Masters:
    """Return each tensor that the optimizer updates on this rank, with the pieces of weights that it holds.

    DeepSpeed's safe_get_full_* helpers raise for the moments of every group after the first, and give
    another weight's values under round_robin_gradients.
    """
    wrapper, inner = engine.optimizer, inner_optimizer(engine)
    if engine.zero_optimization_stage() == 3:
        flats = zip(wrapper.fp32_partitioned_groups_flat, wrapper.fp16_groups, strict=True)
        return {flat: list(_stage3_pieces(weights)) for flat, weights in flats}
    if is_sharded(engine):
        groups = getattr(wrapper, "bit16_groups", None) or wrapper.bf16_groups
        partitions = getattr(wrapper, "single_partition_of_fp32_groups", None) or wrapper.fp32_groups_flat_partition
        return {flat: [_flat_piece(x, len(flat)) for x in each] for flat, each in zip(partitions, groups, strict=True)}
    if wrapper is inner:
        weights = (x for group in inner.param_groups for x in group["params"] if x.requires_grad)
        return {weight: [Piece.whole(weight, weight.shape)] for weight in weights}
    if hasattr(wrapper, "fp32_groups"):  # FP16_UnfusedOptimizer
        pairs = zip(chain(*wrapper.fp16_groups), chain(*wrapper.fp32_groups), strict=True)
        return {master: [Piece.whole(weight, weight.shape)] for weight, master in pairs}
    found = {}
    for weights, flat in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat, strict=True):  # FP16_Optimizer
        offsets = accumulate((weight.numel() for weight in weights), initial=0)
        found[flat] = [Piece.whole(weight, weight.shape, at) for weight, at in zip(weights, offsets, strict=False)]
    return found


def slots(inner: Any, master: torch.Tensor) -> Mapping[str, Any]:
    """FusedAdam keeps one count for a whole group, in the state of its last parameter with a gradient."""
    own = inner.state.get(master, {})
    groups = (group["params"] for group in inner.param_groups if any(master is each for each in group["params"]))
    if not isinstance(inner, FusedAdam) or not (group := next(groups, None)):
        return own
    return own | {"step": max(inner.state.get(each, {}).get("step", 0) for each in group)}


def grad_scaler(engine: Any) -> torch.amp.GradScaler | None:
    """Return the scaler of torch_autocast mode."""
    stage0 = getattr(engine, "torch_autocast_z0_gradscaler", None)
    return stage0 or getattr(engine.optimizer, "torch_autocast_gradscaler", None)


def loss_scaler(engine: Any) -> Any:
    """Return the object with the `cur_scale` of fp16 mode."""
    wrapper = engine.optimizer
    return getattr(wrapper, "loss_scale_config", None) or getattr(wrapper, "loss_scaler", wrapper)


def _stage3_pieces(weights: list[Any]) -> Iterator[Piece]:
    offset = 0
    for weight in weights:
        start = dist.get_rank() * (size := weight.partition_numel())
        yield Piece(weight, weight.ds_shape, start, offset, max(min(size, weight.ds_numel - start), 0))
        offset += size


def _flat_piece(weight: torch.Tensor, size: int) -> Piece:
    """Find this rank's piece by where the weight lies in its group's flat buffer."""
    begins = int(weight.storage_offset()) - dist.get_rank() * size  # from the start of this rank's partition
    length = min(begins + weight.numel(), size) - max(begins, 0)
    return Piece(weight, weight.shape, max(-begins, 0), max(begins, 0), max(length, 0))
