"""The trace: how records leave the ranks and are put together again, one step at a time.

Rank 0 sends its tensors, as safetensors. Every rank sends digests of its own.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch

from halfcheck.trace.observer import Observation, digest
from halfcheck.trace.state import State

MASTER, BUFFER, EXPORTED = "master", "buffer", "exported"
RECEIVED = "received_gradient"  # in the state of an optimizer whose update cannot be read backwards
MOMENTS = ("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
PIECE_BYTES = 2**24  # tensors travel in pieces, so that a large state is never held twice


class Incomplete(Exception):
    """A record lacks something that the judge needs, which is the adapter's doing."""


@dataclass
class Record:
    """What one rank reports for one step. Step 0 is the state before the first."""

    step: int
    observed: Observation
    digests: dict[tuple[str, str], int] = field(default_factory=dict)
    """A checksum of each tensor, by its kind (MASTER or one of MOMENTS) and its parameter."""
    counts: dict[str, int] = field(default_factory=dict)
    slots: dict[str, set[str]] = field(default_factory=dict)
    """The keys of all that the optimizer keeps for each parameter."""
    lrs: list[float] = field(default_factory=list)
    scale: float | None = None
    skipped: bool | None = None
    grad_norm: float | None = None


@dataclass
class Reached:
    """A rank is through with a step. Sent ahead of the record, whose collectives can hang."""

    step: int


@dataclass
class Step:
    records: list[Record]
    tensors: dict[str, dict[str, torch.Tensor]]
    """The tensors of rank 0, by kind and name."""

    @property
    def first(self) -> Record:
        return self.records[0]

    @property
    def number(self) -> int:
        return self.first.step

    @property
    def loss(self) -> float | None:
        losses = [loss for record in self.records for loss in record.observed.losses]
        return sum(losses) / len(losses) if losses else None

    def state(self) -> Iterator[tuple[str, str, torch.Tensor]]:
        """Yield the kind, the parameter and the value of every master and moment."""
        return ((kind, name, value) for kind in (MASTER, *MOMENTS) for name, value in self.tensors[kind].items())


def send(
    channel: Callable[[Any], None],
    step: int,
    rank: int,
    state: State | None,
    observed: Observation,
    buffers: dict[str, torch.Tensor],
) -> None:
    record = Record(step, observed)
    if state is not None:
        tensors = {(MASTER, name): value for name, value in state.masters.items()}
        for name, slots in state.optimizer.items():
            tensors |= {(kind, name): slots[kind] for kind in MOMENTS if slots.get(kind) is not None}
            record.slots[name] = {str(key) for key, value in slots.items() if value is not None}
            if slots.get("step") is not None:
                record.counts[name] = int(slots["step"])
        record.digests = {key: digest(value) for key, value in tensors.items()}
        record.lrs = [float(lr) for lr in state.lrs]
        record.scale = None if state.scale is None else float(state.scale)
        record.skipped = None if state.skipped is None else bool(state.skipped)
        record.grad_norm = None if state.grad_norm is None else float(state.grad_norm)
        if rank == 0:
            received = {name: own[RECEIVED] for name, own in state.optimizer.items() if own.get(RECEIVED) is not None}
            for kind, more in ((BUFFER, buffers), (EXPORTED, state.exported or {}), (RECEIVED, received)):
                tensors |= {(kind, name): value for name, value in more.items()}
            for piece in _pieces(tensors):
                channel(safetensors.torch.save(piece))
    channel(record)


def _pieces(tensors: dict[tuple[str, str], torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    piece, size = {}, 0
    for (kind, name), value in tensors.items():
        piece[f"{kind}:{name}"] = value.detach().to("cpu", copy=True).contiguous()
        size += value.nbytes
        if size >= PIECE_BYTES:
            yield piece
            piece, size = {}, 0
    if piece:
        yield piece


def read(messages: Iterable[tuple[int, Any]], ranks: int) -> Iterator[Step]:
    """Yield each step once all ranks have reported it."""
    waiting: list[deque[Record]] = [deque() for _ in range(ranks)]
    states: deque[dict[str, dict[str, torch.Tensor]]] = deque([defaultdict(dict)])
    for rank, message in messages:
        if isinstance(message, bytes):
            for key, value in sorted(safetensors.torch.load(message).items()):
                kind, name = key.split(":", 1)
                states[-1][kind][name] = value
            continue
        if not isinstance(message, Record):
            continue
        waiting[rank].append(message)
        if rank == 0:
            states.append(defaultdict(dict))
        if all(waiting):
            yield Step([queue.popleft() for queue in waiting], states.popleft())


def first_change(before: Step, after: Step) -> tuple[str, str] | None:
    """Return the first kind and parameter that differ. State that does not exist yet counts as zero."""
    for kind, name, new in after.state():
        old = before.tensors[kind].get(name)
        if bool(new.any()) if old is None else not torch.equal(old, new):
            return kind, name
    moved = (name for name, count in after.first.counts.items() if count != before.first.counts.get(name, 0))
    return next((("step count", name) for name in moved), None)
