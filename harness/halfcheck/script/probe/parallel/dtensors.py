"""Reads where a DTensor's local part lies in the whole tensor, and which ranks share it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from halfcheck import torch_internals
from halfcheck.record.parallel import Group
from halfcheck.script.framework import Shard


def narrowed(whole: Shard, tensor: Any) -> Shard:
    """Return the part of a whole weight that this rank has in a DTensor."""
    indices = _indices(tensor.shape, tensor.device_mesh, tuple(tensor.placements))
    length = torch.Size(map(len, indices)).numel()
    if length in (0, whole.length):
        return replace(whole, length=length)
    strides = torch.empty(tensor.shape, device="meta").stride()
    first, last = (sum(int(each[at]) * stride for each, stride in zip(indices, strides, strict=True)) for at in (0, -1))
    return replace(whole, start=first, length=length, indices=None if last - first + 1 == length else indices)


def ranks_of(tensor: Any) -> Group:
    return tuple(sorted(tensor.device_mesh.mesh.flatten().tolist()))


def axes_of(tensor: Any) -> Iterator[tuple[Group, str]]:
    """Yield this rank's group on each axis of a DTensor's mesh, with the name of the axis."""
    mesh = tensor.device_mesh
    for axis, name in enumerate(mesh.mesh_dim_names or [""] * mesh.ndim):
        if mesh.size(axis) > 1:
            yield tuple(dist.get_process_group_ranks(mesh.get_group(axis))), name


@cache
def _indices(shape: torch.Size, mesh: Any, placements: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
    """Have torch deal out the indices of each dimension, which takes no collective."""
    from torch.distributed.tensor import Replicate, distribute_tensor  # slow to import, unless the script has done so

    indices = []
    with torch_internals.disable_dispatch_modes():
        for dim, size in enumerate(shape):
            line = torch.arange(size, device="cpu").view([size if each == dim else 1 for each in range(len(shape))])
            splits = [hasattr(each, "dim") and each.dim % len(shape) == dim for each in placements]
            along = [each if is_split else Replicate() for each, is_split in zip(placements, splits, strict=True)]
            own = distribute_tensor(line, mesh, along, src_data_rank=None).to_local() if any(splits) else line
            indices.append(own.flatten().cpu())
    return tuple(indices)
