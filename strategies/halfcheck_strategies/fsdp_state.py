"""Reads whole masters and moments out of PyTorch's two FSDPs."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from halfcheck import Job, State
from halfcheck_strategies import gathering


def fsdp1_state(job: Job, model: nn.Module, optimizer: torch.optim.Optimizer, **reported: Any) -> State:
    """Join the shards here: `get_optimizer_state_dict` would take a step on an optimizer that has no state yet."""
    shards, units = job.parameters(model), FullyShardedDataParallel.fsdp_modules(model)
    # Inner units come later, and so have the last word on a parameter.
    owners: dict[torch.Tensor, nn.Module] = {weight: unit for unit in units for weight in unit.parameters()}
    sizes = _from_all_ranks({name: shard.numel() for name, shard in shards.items()})
    for root in units[:1]:  # the first unit to be summoned takes itself for the root
        with FullyShardedDataParallel.summon_full_params(root, recurse=False, writeback=False):
            pass

    def gather(names: list[str]) -> gathering.Found:
        by_unit = defaultdict(list)
        masters: dict[str, torch.Tensor] = {}
        for name in names:
            by_unit[owners[shards[name]]].append(name)
        for unit, own in by_unit.items():
            with FullyShardedDataParallel.summon_full_params(unit, recurse=False, writeback=False):
                whole = job.parameters(model)
                masters |= {name: whole[name].detach().clone() for name in own}
        everyone = _from_all_ranks({name: _numbers(optimizer.state.get(shards[name], {})) for name in names})
        return {name: (x, _joined([each[name] for each in everyone], x, job.rank)) for name, x in masters.items()}

    lrs = [group["lr"] for group in optimizer.param_groups]
    return gathering.state({name: sum(each[name] for each in sizes) for name in shards}, gather, lrs=lrs, **reported)


def fsdp2_state(parameters: dict[str, torch.Tensor], optimizer: torch.optim.Optimizer, **reported: Any) -> State:
    shards = State.of(parameters, optimizer)

    def whole(value: Any) -> Any:
        return value.full_tensor() if isinstance(value, DTensor) else value

    def gather(names: list[str]) -> gathering.Found:
        return {x: (whole(parameters[x]), {key: whole(v) for key, v in shards.optimizer[x].items()}) for x in names}

    return gathering.state({name: x.numel() for name, x in parameters.items()}, gather, lrs=shards.lrs, **reported)


def _from_all_ranks(own: Any) -> list[Any]:
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return everyone


def _numbers(slots: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {key: torch.as_tensor(x).cpu() for key, x in slots.items() if isinstance(x, torch.Tensor | int | float)}


def _joined(ranks: list[dict[str, torch.Tensor]], master: torch.Tensor, rank: int) -> dict[str, Any]:
    whole = {}
    for key in {key for slots in ranks for key in slots}:
        parts = [slots[key] for slots in ranks if key in slots]
        if parts[0].dim() and sum(map(torch.numel, parts)) > master.numel():  # NO_SHARD: each has all of it
            parts = [ranks[rank][key]]
        whole[key] = torch.cat([part.flatten() for part in parts]).view_as(master) if parts[0].dim() else max(parts)
    return whole
