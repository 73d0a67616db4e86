"""Estimates the memory and the temporary files that a user's model needs, and refuses one that will not fit."""

import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from halfcheck.errors import BadInput
from halfcheck.suite.adapter.task import Workload
from halfcheck.tape.modes import Mode
from halfcheck.tape.tape import flat

# Bytes for each trainable parameter under Adam; ci/benchmarks/memory.py measures them.
JUDGE_BYTES, RANK_BYTES, FILE_BYTES = 8, 24, 48
TWIN_BYTES = 24  # more in the judge, for an optimizer that it has to run itself
LARGEST_BYTES = 32  # for each element of the largest weight, of which the judge and each rank hold a few copies
FP32_BYTES = 4  # for each frozen parameter in the judge, which first tries the model in fp32
PROCESS_BYTES = 2**29
GIB = 2**30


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
        trainable, frozen = ([x for x in weights if x.requires_grad == wanted] for wanted in (True, False))
        counts = sum(x.numel() for x in trainable), sum(x.numel() for x in frozen)
        largest = max((x.numel() for x in weights), default=0)
        return cls(*counts, sum(x.nbytes for x in frozen), largest, _activations(workload), has_twin)

    @property
    def files(self) -> int:
        return FILE_BYTES * self.trainable + self.frozen_bytes + FP32_BYTES * self.frozen

    def memory(self, ranks: int) -> int:
        """Return the bytes that a case needs. `ranks` counts those that keep their state in this machine's memory."""
        weights = self.trainable * (JUDGE_BYTES + TWIN_BYTES * self.has_twin + RANK_BYTES * ranks)
        copies = FP32_BYTES * self.frozen + self.frozen_bytes * ranks + LARGEST_BYTES * self.largest * (ranks + 1)
        return weights + copies + self.held_activations(ranks) + PROCESS_BYTES * (ranks + 3) + self.files * _in_memory()

    def held_activations(self, ranks: int) -> int:
        """Each rank holds its own, and the replay holds them with its tapes. On GPUs, none is in this memory."""
        return self.activations * (ranks + 2) if ranks else 0


def require_room(size: Size, ranks: int, can_shrink: bool = False) -> None:
    """Refuse a model that will not fit, and say what would."""
    needed, free, room = size.memory(ranks), free_memory(), free_room()
    if needed <= free and size.files <= room:
        return
    fixed, millions = PROCESS_BYTES * (ranks + 3), (size.trainable + size.frozen) / 1e6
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


def require_room_to_watch(trainable: int) -> None:
    """Refuse a script whose copies will not fit. Its own memory is its own affair."""
    room = min(free_room(), free_memory()) if _in_memory() else free_room()
    if FILE_BYTES * trainable > room:
        raise BadInput(
            f"watching {trainable / 1e6:,.0f} million trainable parameters needs about "
            f"{FILE_BYTES * trainable / GIB:,.1f} GiB in {tempfile.gettempdir()}, and {room / GIB:,.1f} GiB are free. "
            f"What would fit: a TMPDIR with more room; or {room / FILE_BYTES / 1e6:,.0f} million trainable parameters"
        )


def free_memory() -> int:
    free = psutil.virtual_memory().available
    try:
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no container, or one without a limit
        return free


def free_room() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free


def _in_memory() -> bool:
    """Tell whether temporary files take memory."""
    folder = Path(tempfile.gettempdir()).resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype == "tmpfs"


class _Results(Mode):
    size = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (func.is_view or func._schema.is_mutable or func is torch.ops.aten._unsafe_view.default):
            self.size += sum(x.numel() * max(x.itemsize, 4) for x in flat([result]) if isinstance(x, torch.Tensor))
        return result


def _activations(workload: Workload) -> int:
    """Count them in a pass without gradients, which keeps none. If it raises, the trial that follows says why."""
    results = _Results()
    with suppress(Exception), torch.no_grad():
        batch = next(iter(workload.batches))
        with results:
            workload.loss(workload.model, batch)
    return results.size
