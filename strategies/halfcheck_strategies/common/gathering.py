"""Makes the state of a sharded stack whole a few parameters at a time, so that no rank ever holds all of it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from halfcheck import State

Gathered = dict[str, tuple[torch.Tensor, dict[str, Any]]]  # each parameter's master and optimizer state
MOST_ELEMENTS = 2**22  # that are gathered together, unless one parameter has more


def state(sizes: dict[str, int], gather: Callable[[list[str]], Gathered], **reported: Any) -> State:
    """`sizes` has the elements of each parameter. `gather` is a collective, which all ranks call in one order."""
    batches = _Batches(sizes, gather)
    masters, optimizer = _Column(batches, 0), _Column(batches, 1)
    if sum(sizes.values()) <= MOST_ELEMENTS:
        return State(masters=dict(masters), optimizer=dict(optimizer), **reported)
    return State(masters=masters, optimizer=optimizer, **reported)


class _Batches:
    def __init__(self, sizes: dict[str, int], gather: Callable[[list[str]], Gathered]) -> None:
        self.batch_of: dict[str, list[str]] = {}
        self._gather = gather
        self._last: Gathered = {}
        batch: list[str] = []
        total = 0
        for name, size in sizes.items():
            if (total := total + size) > MOST_ELEMENTS:
                batch, total = [], size
            batch.append(name)
            self.batch_of[name] = batch

    def get(self, name: str) -> tuple[torch.Tensor, dict[str, Any]]:
        if name not in self._last:
            names, self._last = self.batch_of[name], {}
            self._last = self._gather(names)
        return self._last[name]


class _Column(Mapping[str, Any]):
    def __init__(self, batches: _Batches, index: int) -> None:
        self._batches, self._index = batches, index

    def __getitem__(self, name: str) -> Any:
        return self._batches.get(name)[self._index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._batches.batch_of)

    def __len__(self) -> int:
        return len(self._batches.batch_of)
