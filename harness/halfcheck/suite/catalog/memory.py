"""Estimates the memory and the temporary files that a user's model needs, and refuses one that will not fit."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.errors import BadInput
from halfcheck.suite.adapter.task import Workload
from halfcheck.tape.modes import Mode
from halfcheck.tape.tape import flat
from halfcheck.tensors.room import FILE_BYTES, GIB, files_take_memory, free_memory, free_room

# Bytes for each trainable parameter under Adam; evidence/benchmarks/memory.py measures them.
JUDGE_BYTES = 8
RANK_BYTES = 24
TWIN_BYTES = 24  # more in the judge, for an optimizer that it has to run itself
LARGEST_BYTES = 32  # for each element of the largest weight, of which the judge and each rank hold a few copies
FP32_BYTES = 4  # for each frozen parameter in the judge, which first tries the model in fp32
PROCESS_BYTES = 2**29


@dataclass(frozen=True)
class Size:
    trainable: int
    frozen: int
    frozen_bytes: int
    largest: int
    activations: int
    """The bytes of all results in one forward pass."""
    has_twin: bool = False

    @classmethod
    def of(cls, workload: Workload, has_twin: bool = False) -> "Size":
        weights = list(workload.model.parameters())
        frozen = [x for x in weights if not x.requires_grad]
        return cls(
            trainable=sum(x.numel() for x in weights if x.requires_grad),
            frozen=sum(x.numel() for x in frozen),
            frozen_bytes=sum(x.nbytes for x in frozen),
            largest=max((x.numel() for x in weights), default=0),
            activations=_activations(workload),
            has_twin=has_twin,
        )

    @property
    def files(self) -> int:
        return FILE_BYTES * self.trainable + self.frozen_bytes + FP32_BYTES * self.frozen

    def memory(self, ranks: int) -> int:
        """Return the bytes that a case needs. `ranks` counts those that keep their state in this machine's memory."""
        twin_bytes = TWIN_BYTES if self.has_twin else 0
        weights = self.trainable * (JUDGE_BYTES + twin_bytes + RANK_BYTES * ranks)
        copies = FP32_BYTES * self.frozen + self.frozen_bytes * ranks + LARGEST_BYTES * self.largest * (ranks + 1)
        files = self.files if files_take_memory() else 0
        return weights + copies + self.held_activations(ranks) + PROCESS_BYTES * (ranks + 3) + files

    def held_activations(self, ranks: int) -> int:
        """Return the bytes of activations in host memory: those of each rank, of the replay and of its tapes."""
        return self.activations * (ranks + 2) if ranks else 0


def require_room(size: Size, ranks: int, can_shrink: bool = False) -> None:
    """Refuse a model that will not fit, and say what would."""
    needed = size.memory(ranks)
    free = free_memory()
    room = free_room()
    if needed <= free and size.files <= room:
        return
    fixed = PROCESS_BYTES * (ranks + 3)
    millions = (size.trainable + size.frozen) / 1e6
    share = max(0, min((free - fixed) / (needed - fixed), room / size.files))
    fewer = next((count for count in range(ranks - 1, 0, -1) if size.memory(count) <= free), None)
    activations = size.held_activations(ranks)
    ways = {
        "--shrink, which builds the same architecture small": can_shrink,
        f"--world-size {fewer}": fewer and size.files <= room,
        "a TMPDIR with more room": needed <= free,
        "smaller batches": needed > free > needed - activations,
        f"a model like it with {share * millions:,.0f} million parameters": True,
    }
    raise BadInput(
        f"this model's {millions:,.0f} million parameters need about {needed / GIB:,.1f} GiB of memory, "
        f"{activations / GIB:,.1f} of them for activations, and {size.files / GIB:,.1f} GiB in "
        f"{tempfile.gettempdir()}; {free / GIB:,.1f} and {room / GIB:,.1f} GiB are free. What would fit: "
        + "; or ".join(way for way, helps in ways.items() if helps)
    )


class _ActivationCounter(Mode):
    size = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (
            func.is_view or torch_internals.operator_schema(func).is_mutable or func is torch_internals.UNSAFE_VIEW
        ):
            self.size += sum(x.numel() * max(x.itemsize, 4) for x in flat([result]) if isinstance(x, torch.Tensor))
        return result


def _activations(workload: Workload) -> int:
    """Count the bytes of activations in a pass without gradients. If that raises, the trial that follows says why."""
    counter = _ActivationCounter()
    with suppress(Exception), torch.no_grad():
        batch = next(iter(workload.batches))
        with counter:
            workload.loss(workload.model, batch)
    return counter.size
