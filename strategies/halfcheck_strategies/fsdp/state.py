"""Reads the state of PyTorch's two FSDPs.

The watcher may start no collective in the user's process, so it asks where this rank's shards lie. The adapters want
whole masters and moments, and have FSDP's public functions gather them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any

import torch
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

from halfcheck import Job, Shard, State
from halfcheck_strategies.common import gathering


def gathered_shards(flat: Any) -> Iterator[Shard]:
    """Yield where each weight lies in a flat parameter that has been gathered from all ranks."""
    starts = zip(accumulate(flat._numels_with_padding, initial=0), flat._is_padding_mask, strict=False)
    offsets = (start for start, is_padding in starts if not is_padding)
    for (weight, shape), offset in zip(_weights(flat), offsets, strict=True):
        yield Shard.whole(weight, shape, offset)


def local_shards(flat: Any) -> Iterator[Shard]:
    """Yield the part of each weight that lies in this rank's share of a flat parameter."""
    for (weight, shape), info in zip(_weights(flat), flat._shard_param_infos, strict=True):
        yield Shard(
            weight,
            shape,
            start=info.intra_param_start_idx or 0,
            offset=info.offset_in_shard or 0,
            length=info.numel_in_shard or 0,
        )


def row_shard(tensor: DTensor, local_shape: Sequence[int], offsets: Sequence[int]) -> Shard | None:
    """Return this rank's rows of one of FSDP2's weights, or None if the weight is split by more than its rows."""
    has_partial_rows = local_shape[0] > 0 and tuple(local_shape[1:]) != tensor.shape[1:]
    if has_partial_rows:
        return None
    start = offsets[0] * tensor.shape[1:].numel()
    return Shard(tensor, tensor.shape, start=start, offset=0, length=torch.Size(local_shape).numel())


def fsdp1_state(job: Job, model: nn.Module, optimizer: torch.optim.Optimizer, **reported: Any) -> State:
    """Return the whole state of a model under FSDP1 with `use_orig_params`. This is a collective.

    The moments are joined here, since `get_optimizer_state_dict` would step an optimizer that has no state yet.
    """
    shards = job.parameters(model)
    units = fsdp.FullyShardedDataParallel.fsdp_modules(model)
    # Inner units come later, and so have the last word on a parameter.
    owners: dict[torch.Tensor, nn.Module] = {weight: unit for unit in units for weight in unit.parameters()}
    sizes = gathering.from_ranks({name: shard.numel() for name, shard in shards.items()})
    if units:
        with _summoned(units[0]):  # the first unit to be summoned takes itself for the root
            pass

    def gather(names: list[str]) -> gathering.Gathered:
        by_unit = defaultdict(list)
        masters: dict[str, torch.Tensor] = {}
        for name in names:
            by_unit[owners[shards[name]]].append(name)
        for unit, own in by_unit.items():
            with _summoned(unit):
                whole = job.parameters(model)
                masters |= {name: whole[name].detach().clone() for name in own}
        everyone = gathering.from_ranks(
            {name: _as_cpu_tensors(optimizer.state.get(shards[name], {})) for name in names}
        )
        gathered = {}
        for name, master in masters.items():
            states = [of_rank[name] for of_rank in everyone]
            gathered[name] = (master, _joined(states, master, job.rank, has_shard=sizes[job.rank][name] > 0))
        return gathered

    lrs = [group["lr"] for group in optimizer.param_groups]
    whole_sizes = {name: sum(of_rank[name] for of_rank in sizes) for name in shards}
    return gathering.state(whole_sizes, gather, lrs=lrs, optimizers=[optimizer], **reported)


def fsdp2_state(parameters: dict[str, torch.Tensor], optimizer: torch.optim.Optimizer, **reported: Any) -> State:
    """Return the whole state of a model under FSDP2. This is a collective."""
    shards = State.of(parameters, optimizer)

    def whole(value: Any) -> Any:
        return value.full_tensor() if isinstance(value, DTensor) else value

    def gather(names: list[str]) -> gathering.Gathered:
        gathered = {}
        for name in names:
            master = whole(parameters[name])
            gathered[name] = (master, {key: whole(value) for key, value in shards.optimizer[name].items()})
        return gathered

    sizes = {name: x.numel() for name, x in parameters.items()}
    return gathering.state(sizes, gather, lrs=shards.lrs, optimizers=shards.optimizers, **reported)


def _weights(flat: Any) -> Iterator[tuple[tuple[Any, str], torch.Size]]:
    """Yield each weight in a flat parameter, as the pair of its module and its name, with its shape."""
    return zip(((info.module, info.param_name) for info in flat._param_infos), flat._shapes, strict=True)


def _summoned(unit: nn.Module) -> AbstractContextManager[None]:
    return fsdp.FullyShardedDataParallel.summon_full_params(unit, recurse=False, writeback=False)


def _as_cpu_tensors(state: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {key: torch.as_tensor(x).cpu() for key, x in state.items() if isinstance(x, torch.Tensor | int | float)}


def _joined(ranks: list[dict[str, torch.Tensor]], master: torch.Tensor, rank: int, has_shard: bool) -> dict[str, Any]:
    """Join the ranks' optimizer states for one weight into the state of the whole weight."""
    whole = {}
    for key in {key for state in ranks for key in state}:
        parts = [state[key] for state in ranks if key in state]
        if parts[0].dim() == 0:
            # Each rank reports its own number, so that a difference shows. One without a shard never steps the weight.
            whole[key] = ranks[rank].get(key) if has_shard else max(parts)
        elif sum(part.numel() for part in parts) > master.numel():  # under NO_SHARD, each rank has all of it
            whole[key] = ranks[rank][key].flatten().view_as(master)
        else:
            whole[key] = torch.cat([part.flatten() for part in parts]).view_as(master)
    return whole
