"""Puts whole tensors together from the shards that the ranks hold."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import torch

from halfcheck.record.step import ShardKey
from halfcheck.tensors import store
from halfcheck.tensors.store import LazyTensor, TensorStore


def join(ranks: Sequence[Mapping[ShardKey, LazyTensor | None]], shapes: Mapping[str, torch.Size]) -> TensorStore:
    """Return each weight's flattened tensor. A shard that several ranks hold is their mean.

    None stands for a shard of zeros, and a weight that has only such shards gets no entry.
    """
    holders = Counter(key for shards in ranks for key in shards)
    by_name: dict[str, list[tuple[ShardKey, LazyTensor]]] = defaultdict(list)
    for shards in ranks:
        for key, values in shards.items():
            if values is not None:
                by_name[key[0]].append((key, values))
    wholes = TensorStore()
    for name, parts in by_name.items():
        key, values = parts[0]
        is_whole = values.numel() == shapes[name].numel() and holders[key] == len(parts) == 1
        if is_whole and values.dtype == torch.float32:
            wholes.kept[name] = values
            continue
        whole = torch.zeros(shapes[name].numel(), dtype=torch.float32, device=store.CPU)
        for key, values in parts:
            _, start, length = key
            whole[start : start + length].add_(store.load(values).real.reshape(-1), alpha=1 / holders[key])
        wholes[name] = whole
    return wholes
