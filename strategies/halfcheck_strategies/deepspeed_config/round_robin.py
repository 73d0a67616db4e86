"""Reads masters and moments under `round_robin_gradients`.

That setting reorders the flat buffers of stages 1 and 2, while DeepSpeed's map from a weight to its master,
which `safe_get_full_fp32_param` uses, keeps the first order. So go by where each weight really lies.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from halfcheck import State


def reread(state: State, engine: Any, parameters: dict[str, torch.Tensor]) -> State:
    wrapper = engine.optimizer
    names = {weight: name for name, weight in parameters.items()}
    masters, optimizer = {}, {}
    for weights, partition in zip(wrapper.bit16_groups, wrapper.single_partition_of_fp32_groups, strict=True):
        slots = wrapper.optimizer.state.get(partition, {})
        flats = {"master": partition} | {
            key: slots[key] for key in sorted(slots) if key != "step" and torch.is_tensor(slots[key])
        }
        wholes = {key: _gather(flat.detach().to(engine.device)) for key, flat in flats.items()}
        for weight in weights:
            part = slice(weight.storage_offset(), weight.storage_offset() + weight.numel())
            own = {key: whole[part].view_as(weight) for key, whole in wholes.items()}
            masters[names[weight]] = own.pop("master")
            optimizer[names[weight]] = own | {"step": slots.get("step")}
    return replace(state, masters=masters, optimizer=optimizer)


def _gather(partition: torch.Tensor) -> torch.Tensor:
    parts = [torch.empty_like(partition) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, partition)
    return torch.cat(parts)
