"""Keeps the updates that a framework promises to orthogonalize, since the judge needs whole matrices for those."""

import torch

from halfcheck.record.step import ShardKey
from halfcheck.script.framework import Shard
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.shards import OwnedParams, Weight, weight_shapes
from halfcheck.tensors.store import LazyTensor
from halfcheck.tensors.values import local, wide

MOST_ELEMENTS = 2**24  # in one step, unless a single matrix has more


class OrthogonalUpdates:
    """The updates of some of one step's matrices. Each rank chooses the same ones."""

    def __init__(self, params: OwnedParams, names: WeightNames) -> None:
        self._params, self._names = params, names
        self._before: dict[Shard, torch.Tensor] = {}
        self.chosen: set[Weight] = set()
        self.leaves_some_out = False
        self.moves: dict[ShardKey, LazyTensor | None] = {}
        """Each shard's update over the learning rate, without weight decay."""

    def before_update(self, masters: list[torch.Tensor]) -> None:
        shapes = weight_shapes({master: self._params[master] for master in masters})
        total = 0
        for weight in sorted(shapes, key=lambda weight: (shapes[weight].numel(), self._names[weight])):
            total += shapes[weight].numel()
            if total <= MOST_ELEMENTS or not self.chosen:
                self.chosen.add(weight)
        self.leaves_some_out = len(self.chosen) < len(shapes)
        self._before = {shard: shard.of(local(master)).clone() for master in masters for shard in self._chosen(master)}

    def after_update(self, master: torch.Tensor, lr: float, weight_decay: float) -> None:
        for shard in self._chosen(master):
            decayed = wide(self._before.pop(shard)) * (1 - lr * weight_decay)
            move = (decayed - shard.of(local(master))) / lr
            self.moves[self._names[shard.weight], shard.start, shard.length] = move.cpu()

    def _chosen(self, master: torch.Tensor) -> list[Shard]:
        return [shard for shard in self._params[master] if shard.length and shard.weight in self.chosen]
