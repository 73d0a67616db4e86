"""Makes the state of a sharded stack whole a few parameters at a time, so that no rank ever holds all of it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from halfcheck import State

Gathered = dict[str, tuple[torch.Tensor, dict[str, Any]]]  # each parameter's master and optimizer state
MOST_ELEMENTS = 2**22  # in one batch, unless a single parameter has more


def state(sizes: dict[str, int], gather: Callable[[list[str]], Gathered], **reported: Any) -> State:
    """Return a `State` whose tensors are gathered as they are read, or at once if the model is small.

    `sizes` has each parameter's number of elements. `gather` is a collective, which all ranks call in the same order.
    """
    batches = _ParameterBatches(sizes, gather)
    masters = _LazyMapping(batches, index=0)
    optimizer = _LazyMapping(batches, index=1)
    if sum(sizes.values()) <= MOST_ELEMENTS:
        return State(masters=dict(masters), optimizer=dict(optimizer), **reported)
    return State(masters=masters, optimizer=optimizer, **reported)


def from_ranks(own: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    """Return what each rank of the group gives. Its tensors have to be on the CPU."""
    everyone: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, own, group)
    return everyone


def on_cpu(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value.detach().cpu().clone() if torch.is_tensor(value) else value for key, value in state.items()}


def with_other_stages(own: State, stages: dist.ProcessGroup) -> State:
    """Add to the state of a pipeline's stage that of the others. This is a collective.

    For a weight that several stages hold, each keeps its own copy, so that a difference between them shows.
    """
    masters = on_cpu(own.masters)
    optimizer = {name: on_cpu(slots) for name, slots in own.optimizer.items()}
    for their_masters, their_optimizer in from_ranks((masters, optimizer), stages):
        masters = their_masters | masters
        optimizer = their_optimizer | optimizer
    return replace(own, masters=masters, optimizer=optimizer)


class _ParameterBatches:
    """Groups the parameters into batches, and keeps only the batch that was gathered last."""

    def __init__(self, sizes: dict[str, int], gather: Callable[[list[str]], Gathered]) -> None:
        self.batch_of: dict[str, list[str]] = {}
        self._gather = gather
        self._last: Gathered = {}
        batch: list[str] = []
        total = 0
        for name, size in sizes.items():
            total += size
            if total > MOST_ELEMENTS:
                batch = []
                total = size
            batch.append(name)
            self.batch_of[name] = batch

    def get(self, name: str) -> tuple[torch.Tensor, dict[str, Any]]:
        if name not in self._last:
            self._last = {}  # frees the previous batch before the next is gathered
            self._last = self._gather(self.batch_of[name])
        return self._last[name]


class _LazyMapping(Mapping[str, Any]):
    """Maps each parameter's name to its master (index 0) or its optimizer state (index 1)."""

    def __init__(self, batches: _ParameterBatches, index: int) -> None:
        self._batches = batches
        self._index = index

    def __getitem__(self, name: str) -> Any:
        return self._batches.get(name)[self._index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._batches.batch_of)

    def __len__(self) -> int:
        return len(self._batches.batch_of)
