"""Checksums each entry of an optimizer's state inside the rank, so that ranks can be compared without their tensors."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from halfcheck import torch_internals
from halfcheck.optimizers import entries
from halfcheck.record.optimizer_state import Entry, StateDigests
from halfcheck.script.probe import distributed
from halfcheck.script.probe.frameworks import Frameworks
from halfcheck.script.probe.shards import OwnedParams
from halfcheck.script.probe.sketches import GradientSketch


class StateDigester:
    """Is made as a step begins. It does nothing where there are no other ranks."""

    def __init__(
        self, optimizer: Optimizer, params: OwnedParams, frameworks: Frameworks, name_of: Callable[[torch.Tensor], str]
    ) -> None:
        self._optimizers = [optimizer, *inner_optimizers(optimizer)]
        self._params = params
        self._frameworks = frameworks
        self._name_of = name_of
        self._unreadable: set[str] = set()
        self._before = self._digests() if distributed.world_size() > 1 else None

    def finish(self, received: Mapping[torch.Tensor, GradientSketch]) -> StateDigests | None:
        """Return the record of a step whose update was given these gradients."""
        if self._before is None:
            return None
        gradients = {self._name_of(tensor): gradient.checksum for tensor, gradient in received.items()}
        after = self._digests()
        return StateDigests(before=self._before, after=after, gradients=gradients, unreadable=self._unreadable)

    def _digests(self) -> dict[Entry, int]:
        digests = {}
        for entry, value in self._entries():
            try:
                digests[entry] = entries.checksum(value)
            except Exception:  # an entry may hold anything, and reading it must not end the script
                self._unreadable.add(entry.label)
        return digests

    def _entries(self) -> Iterator[tuple[Entry, Any]]:
        for label, value in entries.shared_entries(self._optimizers):
            yield Entry(label), value
        for index, optimizer in enumerate(self._optimizers):
            if index and optimizer.state is self._optimizers[0].state:
                continue
            owner = f" of its {type(optimizer).__name__}" if index else ""
            for tensor in self._params:
                # Only beside a master that is sharded too does the judge know which ranks hold the same part.
                is_sharded = torch_internals.is_dtensor(tensor)
                for key, value in self._frameworks.state(optimizer, tensor).items():
                    entry = Entry(f"state[{key!r}]{owner}", self._name_of(tensor))
                    yield entry, torch_internals.local_tensor(value) if is_sharded else value


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizers that this one wraps."""
    return [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
