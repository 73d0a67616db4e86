"""Reads a DeepSpeed engine: where each optimizer wrapper keeps its masters, its moments and its loss scale.

The watcher uses this rank's shards as they are. For the adapters, `read_state` gathers them into whole tensors.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from itertools import chain
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from deepspeed.ops.adam import FusedAdam
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from halfcheck import LossScaler, ScalerState, Shard, State
from halfcheck_strategies.common import gathering

Masters = dict[torch.Tensor, list[Shard]]
Locations = dict[str, tuple[torch.Tensor, Shard]]  # for each parameter, the master that holds this rank's shard of it


def strategy_name(stage: int, autocast: bool) -> str:
    """Return the name of the suite's strategy for such an engine without offload, which known issues match."""
    if not autocast:
        return f"deepspeed_zero{stage}"
    return "deepspeed_autocast" if stage == 2 else f"deepspeed_autocast_zero{stage}"


def inner_optimizer(engine: Any) -> Any:
    """Return the torch optimizer inside DeepSpeed's wrapper."""
    return getattr(engine.optimizer, "optimizer", engine.optimizer)


def masters(engine: Any) -> Masters:
    """Return each tensor that the optimizer updates on this rank, with the shards of weights that it holds.

    DeepSpeed's safe_get_full_* helpers raise for the moments of every group after the first, and give
    another weight's values under round_robin_gradients.
    """
    wrapper = engine.optimizer
    found: Masters = {}
    if engine.zero_optimization_stage() == 3:
        for flat, weights in zip(wrapper.fp32_partitioned_groups_flat, wrapper.fp16_groups, strict=True):
            found[flat] = list(_stage3_shards(weights))
    elif _is_sharded(engine):
        groups = getattr(wrapper, "bit16_groups", None) or wrapper.bf16_groups
        partitions = getattr(wrapper, "single_partition_of_fp32_groups", None) or wrapper.fp32_groups_flat_partition
        for flat, weights, replicas in zip(partitions, groups, wrapper.real_dp_process_group, strict=True):
            found[flat] = [_partition_shard(weight, len(flat), dist.get_rank(replicas)) for weight in weights]
    elif wrapper is inner_optimizer(engine):
        for weight in chain.from_iterable(group["params"] for group in wrapper.param_groups):
            if weight.requires_grad:
                found[weight] = [Shard.whole(weight, weight.shape)]
    elif hasattr(wrapper, "fp32_groups"):  # FP16_UnfusedOptimizer
        for weight, master in zip(chain(*wrapper.fp16_groups), chain(*wrapper.fp32_groups), strict=True):
            found[master] = [Shard.whole(weight, weight.shape)]
    else:  # FP16_Optimizer
        for weights, flat in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat, strict=True):
            found[flat] = list(_whole_shards(weights))
    return found


def optimizer_state(optimizer: Any, master: torch.Tensor) -> Mapping[str, Any]:
    """Return a master's moments and step count, as a torch optimizer would keep them."""
    state = optimizer.state.get(master, {})
    if isinstance(optimizer, FusedAdam):
        # FusedAdam keeps one count for a whole group, in the state of its last parameter with a gradient.
        for group in optimizer.param_groups:
            if any(master is member for member in group["params"]):
                count = max(optimizer.state.get(member, {}).get("step", 0) for member in group["params"])
                return state | {"step": count}
    return state


def grad_scaler(engine: Any) -> torch.amp.GradScaler | None:
    """Return the scaler of torch_autocast mode."""
    stage0 = getattr(engine, "torch_autocast_z0_gradscaler", None)
    return stage0 or getattr(engine.optimizer, "torch_autocast_gradscaler", None)


class Fp16Scaler(LossScaler):
    """The loss scaler of DeepSpeed's fp16 mode."""

    def __init__(self, engine: Any) -> None:
        self.is_forcing_growth = False
        self._engine = engine

    def read(self) -> ScalerState:
        scaler = _fp16_scaler(self._engine)
        if not self._engine.dynamic_loss_scale():
            return ScalerState(name="DeepSpeed", scale=scaler.cur_scale, identity=id(scaler))
        if isinstance(scaler, DynamicLossScaler):
            patience = scaler.cur_hysteresis
            floor = scaler.min_scale
        else:  # the fp16 wrappers of stage 0 have no hysteresis in older releases
            patience = getattr(scaler, "cur_hysteresis", 1)
            floor = scaler.min_loss_scale
        return ScalerState(
            name="DeepSpeed",
            scale=scaler.cur_scale,
            interval=scaler.scale_window,
            clean=(scaler.cur_iter - scaler.last_overflow_iter - 2) % scaler.scale_window,
            growth=scaler.scale_factor,
            backoff=1 / scaler.scale_factor,
            patience=patience,
            floor=floor,
            identity=id(scaler),
        )

    @contextmanager
    def hastened(self) -> Iterator[None]:
        with (
            mock.patch.object(_fp16_scaler(self._engine), "scale_window", 1),
            mock.patch.object(self._engine.optimizer, "clip_grad", 0.0),
            mock.patch.object(self, "is_forcing_growth", True),
        ):
            yield


def not_loaded(engine: Any, folder: Path) -> Iterator[str]:
    """Yield the weights whose masters are not those in a ZeRO checkpoint, not even when rounded."""
    if engine.load_universal_checkpoint() or not any(folder.glob("*_optim_states.pt")):
        return
    with redirect_stdout(None):
        saved = get_fp32_state_dict_from_zero_checkpoint(folder.parent, folder.name, lazy_mode=True)
    names = {weight: name for name, weight in engine.module.named_parameters() if name in saved}
    for master, shards in masters(engine).items():
        for shard in shards:
            weight: Any = shard.weight
            if weight not in names:
                continue
            expected = saved[names[weight]].contiguous().reshape(-1)[shard.start : shard.start + shard.length]
            actual = shard.of(master.detach())
            if not torch.equal(actual.to("cpu", weight.dtype), expected.to("cpu", weight.dtype)):
                yield names[weight]


def read_state(
    engine: Any, parameters: dict[str, torch.Tensor], skipped: bool, replicas: dist.ProcessGroup | None = None
) -> State:
    """Return the whole state of these parameters. Under ZeRO this is a collective over `replicas`, or all ranks."""
    optimizer = inner_optimizer(engine)
    by_weight = {shard.weight: (master, shard) for master, shards in masters(engine).items() for shard in shards}
    locations = {name: by_weight[weight] for name, weight in parameters.items()}

    def gather(names: list[str]) -> gathering.Gathered:
        wanted = {name: locations[name] for name in names}
        if _is_sharded(engine):
            return _gather_from_ranks(optimizer, wanted, engine.device, replicas)
        return _read_locally(optimizer, wanted)

    return gathering.state(
        {name: shard.shape.numel() for name, (_, shard) in locations.items()},
        gather,
        lrs=[group["lr"] for group in optimizer.param_groups],
        optimizers=[optimizer],
        scale=_loss_scale(engine),
        skipped=skipped,
        grad_norm=engine.get_global_grad_norm(),
    )


def _is_sharded(engine: Any) -> bool:
    return engine.zero_optimization() or hasattr(engine.optimizer, "bf16_groups")  # BF16_Optimizer shards at stage 0


def _stage3_shards(weights: list[Any]) -> Iterator[Shard]:
    """Yield this rank's shards under ZeRO-3, which pads each weight and splits it evenly."""
    offset = 0
    for weight in weights:
        size = weight.partition_numel()
        start = dist.get_rank(weight.ds_process_group) * size
        length = max(min(size, weight.ds_numel - start), 0)
        yield Shard(weight, weight.ds_shape, start=start, offset=offset, length=length)
        offset += size


def _partition_shard(weight: torch.Tensor, partition_size: int, rank: int) -> Shard:
    """Return this rank's shard under ZeRO-1 and 2, which split the flat buffer of a whole group evenly."""
    position = int(weight.storage_offset()) - rank * partition_size  # from the start of this partition
    length = min(position + weight.numel(), partition_size) - max(position, 0)
    return Shard(weight, weight.shape, start=max(-position, 0), offset=max(position, 0), length=max(length, 0))


def _whole_shards(weights: list[torch.Tensor]) -> Iterator[Shard]:
    """Yield where each weight lies in a flat buffer that holds all of them."""
    offset = 0
    for weight in weights:
        yield Shard.whole(weight, weight.shape, offset)
        offset += weight.numel()


def _fp16_scaler(engine: Any) -> Any:
    """Return the object with the `cur_scale` of fp16 mode."""
    wrapper = engine.optimizer
    return getattr(wrapper, "loss_scale_config", None) or getattr(wrapper, "loss_scaler", wrapper)


def _loss_scale(engine: Any) -> float | None:
    if scaler := grad_scaler(engine):
        return scaler.get_scale()
    return _fp16_scaler(engine).cur_scale if engine.fp16_enabled() else None


def _read_locally(optimizer: Any, locations: Locations) -> gathering.Gathered:
    found = {}
    for name, (master, shard) in locations.items():
        state = dict(optimizer_state(optimizer, master))
        for key, value in state.items():
            if _is_array(value) and value.numel() == master.numel():
                state[key] = shard.of(value).view(shard.shape)
        found[name] = (shard.of(master).view(shard.shape), state)
    return found


def _gather_from_ranks(
    optimizer: Any, locations: Locations, device: torch.device, replicas: dist.ProcessGroup | None
) -> gathering.Gathered:
    """Gather by one all-reduce of a table of zeros, into which each rank has written its shards.

    The table's first row has the masters, and each further row one of the moments.
    """
    # ZeRO steps all of its flat partitions together, so they share their keys and their count.
    first_state: dict[str, Any] = next((state for state in optimizer.state.values() if state), {})
    moments = sorted(key for key, value in first_state.items() if key != "step" and _is_array(value))
    if any(group.get("use_muon") for group in optimizer.param_groups):
        moments = []  # Muon's momentum has a layout of its own, and the judge does not read it
    sizes = [shard.shape.numel() for _, shard in locations.values()]
    first_master, _ = next(iter(locations.values()))
    table = torch.zeros(1 + len(moments), sum(sizes), dtype=first_master.dtype, device=device)
    columns = dict(zip(locations, table.split(sizes, dim=1), strict=True))
    for name, (master, shard) in locations.items():
        sources = [master, *(optimizer.state[master][key] for key in moments)]
        for row, source in zip(columns[name], sources, strict=True):
            row[shard.start : shard.start + shard.length].copy_(shard.of(source.detach()))
    dist.all_reduce(table, group=replicas)
    found = {}
    for name, (partition, shard) in locations.items():
        master, *values = (row.view(shard.shape) for row in columns[name])
        own = optimizer.state.get(partition, {})
        numbers = {key: value for key, value in own.items() if _is_number(value)}
        found[name] = (master, numbers | dict(zip(moments, values, strict=True), step=first_state.get("step")))
    return found


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (torch.is_tensor(value) and value.dim() == 0)


def _is_array(value: Any) -> bool:
    return torch.is_tensor(value) and value.dim() > 0
