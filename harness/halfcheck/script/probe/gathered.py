"""Keeps the large weights that a framework gathers for each pass, so that no rank has to hold all of them.

Every rank reads the same gathered weight, and keeps one slice of it. A rank that needs the weight again asks the
others for theirs. Ranks may ask for different weights, or for none, so they work in rounds: in each, every rank says
what it needs, and all of them gather those weights together.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from halfcheck import torch_internals
from halfcheck.errors import NoReference
from halfcheck.script.probe.contents import Contents
from halfcheck.script.probe.distributed import has_process_group
from halfcheck.tensors import room, store
from halfcheck.tensors.values import digest

Key = tuple[int, int]  # the checksum of a weight's values, and its size in bytes
NOTHING: Key = (0, 0)


class Slices:
    """This rank's slices, and its part in the rounds."""

    def __init__(self) -> None:
        self._slices: weakref.WeakValueDictionary[Key, torch.Tensor] = weakref.WeakValueDictionary()
        self._device: torch.device | None = None
        self._is_serving = False

    def keep(self, key: Key, weight: torch.Tensor) -> torch.Tensor:
        """Return this rank's slice of a weight's bytes. It can be gathered for as long as the caller holds it."""
        self._device = weight.device
        if (kept := self._slices.get(key)) is None:
            length = _slice_length(key)
            own = weight.detach().view(-1).view(torch.uint8)[dist.get_rank() * length :][:length]
            with room.needed_for("a slice of each weight"):
                kept = self._slices[key] = own.new_zeros(length)
            kept[: len(own)] = own
        return kept

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Let weights be gathered. All ranks have to enter this context, and they leave it together."""
        if self._device is None or self._is_serving:
            yield
            return
        self._is_serving = True
        try:
            yield
            while self._round(NOTHING):
                pass
        finally:
            self._is_serving = False

    def gather(self, key: Key) -> torch.Tensor:
        """Return all bytes of a weight."""
        if not self._is_serving:
            raise NoReference("a sharded weight is needed for a replay at a point where the other ranks cannot help")
        with torch_internals.disable_dispatch_modes():
            return self._round(key)[key]

    def _round(self, wanted: Key) -> dict[Key, torch.Tensor]:
        """Return the weights that any rank has asked for. Those that this rank did not ask for are empty."""
        wishes = self._from_all(torch.tensor(wanted, device=self._device)).tolist()
        weights = {}
        for key in sorted({(checksum, size) for checksum, size in wishes} - {NOTHING}):
            if (own := self._slices.get(key)) is None:
                raise NoReference("the ranks have gathered different large weights, which only FSDP2 may do")
            whole = self._from_all(own).view(-1)
            weights[key] = whole[: key[1]] if key == wanted else whole.new_empty(0)
        return weights

    def _from_all(self, own: torch.Tensor) -> torch.Tensor:
        rows = own.new_empty(dist.get_world_size(), len(own))
        dist.all_gather(list(rows), own)
        return rows


class GatheredContents(Contents):
    """A weight of which this rank holds only its slice."""

    def __init__(self, tensor: torch.Tensor, slices: Slices) -> None:
        self._slices, self._shape = slices, tensor.shape
        self._key = digest(tensor), tensor.nbytes
        super().__init__(tensor, slices.keep(self._key, tensor))

    @staticmethod
    def can_hold(tensor: torch.Tensor, weight: Any) -> bool:
        """Tell whether all ranks gather this same tensor for a weight."""
        has_other_ranks = has_process_group() and dist.get_world_size() > 1
        if torch_internals.is_dtensor(weight) and weight.device_mesh.size() < dist.get_world_size():
            return False
        return has_other_ranks and not torch_internals.is_dtensor(tensor) and tensor.is_contiguous()

    @property
    def checksum(self) -> int:
        return self._key[0]

    @property
    def copied_bytes(self) -> int:
        return 0 if self._values is None else store.load(self._values).nbytes

    def load(self) -> torch.Tensor:
        super().load()  # it raises if the slice has been released
        return self._slices.gather(self._key).view(self.dtype).view(self._shape)

    def is_still_in(self, tensor: torch.Tensor) -> bool:
        return self._values is not None and (digest(tensor), tensor.nbytes) == self._key

    def release(self) -> None:
        self._values = None


def _slice_length(key: Key) -> int:
    return -(-key[1] // dist.get_world_size())
