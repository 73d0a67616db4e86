"""How states leave the ranks and are put together again, one step at a time.

Rank 0 sends its tensors, a part at a time. Every rank sends digests of its own.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from halfcheck import torch_internals
from halfcheck.optimizers import entries
from halfcheck.spec.state_kinds import MASTER, MOMENTS
from halfcheck.suite.recording.observer import Observation
from halfcheck.suite.recording.state import State
from halfcheck.tensors import store
from halfcheck.tensors.store import LazyTensor, TensorStore
from halfcheck.tensors.values import digest

BUFFER, EXPORTED = "buffer", "exported"
RECEIVED = "received_gradient"  # in the state of an optimizer whose update cannot be read backwards
MESSAGE_BYTES = 2**22


class Incomplete(Exception):
    """A record lacks something that the judge needs, which is the adapter's doing."""


@dataclass
class RankState:
    """What one rank reports for one step. Step 0 is the state before the first."""

    step: int
    observed: Observation
    digests: dict[tuple[str, str], int] = field(default_factory=dict)
    """A checksum of each master and of each entry of the optimizer's state, by its kind and its parameter."""
    shared: dict[str, int] | None = None
    """The same for what the optimizer keeps for no single parameter. None if the strategy does not show that."""
    unreadable: set[str] = field(default_factory=set)
    """The entries that have no checksum."""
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


class Part(NamedTuple):
    """A run of one tensor's elements, on its way from rank 0."""

    kind: str
    name: str
    dtype: torch.dtype
    shape: torch.Size
    start: int
    data: bytearray


@dataclass
class StepState:
    """The state of all ranks after one step."""

    records: list[RankState]
    tensors: dict[str, TensorStore]
    """The tensors of rank 0, by kind and name."""

    @property
    def first(self) -> RankState:
        return self.records[0]

    @property
    def number(self) -> int:
        return self.first.step

    def state(self) -> Iterator[tuple[str, str, LazyTensor]]:
        """Yield the kind, the parameter and the value of every master and moment, without reading any."""
        return ((kind, name, x) for kind in (MASTER, *MOMENTS) for name, x in self.tensors[kind].kept.items())


def send(
    channel: Callable[[Any], None],
    step: int,
    rank: int,
    state: State | None,
    observed: Observation,
    buffers: dict[str, torch.Tensor],
) -> None:
    record = RankState(step, observed)
    if state is not None:
        record.lrs = [float(lr) for lr in state.lrs]
        record.scale = None if state.scale is None else float(state.scale)
        record.skipped = None if state.skipped is None else bool(state.skipped)
        record.grad_norm = None if state.grad_norm is None else float(state.grad_norm)
        if state.optimizers:
            record.shared = _checksums(entries.shared_entries(state.optimizers), record.unreadable)
        message, size = [], 0
        for kind, name, value in _tensors(state, buffers, record):
            if rank != 0:
                continue
            for part in _parts(kind, name, value):
                message.append(part)
                if (size := size + len(part.data)) >= MESSAGE_BYTES:
                    channel(message)
                    message, size = [], 0
        if message:
            channel(message)
    channel(record)


def _tensors(
    state: State, buffers: dict[str, torch.Tensor], record: RankState
) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Yield each tensor with its kind and name, and note it in the record.

    All ranks go through the parameters once and in one order, so a state may gather them as they are asked for.
    """
    for name in dict.fromkeys([*state.masters, *state.optimizer]):
        master, slots = state.masters.get(name), state.optimizer.get(name)
        own = {key: value for key, value in (slots or {}).items() if value is not None}
        if slots is not None:
            record.slots[name] = set(map(str, own))
        if "step" in own:
            record.counts[name] = int(own["step"])
        moments = {key: own[key] for key in MOMENTS if _is_whole_tensor(own.get(key))}
        others = ((str(key), value) for key, value in own.items() if key not in (*moments, "step", RECEIVED))
        for key, checksum in _checksums(others, record.unreadable).items():
            # Some optimizers keep a copy of the weight under the name that findings use for the master.
            record.digests[f"state[{key!r}]" if key == MASTER else key, name] = checksum
        for kind, value in {MASTER: master, **moments, RECEIVED: own.get(RECEIVED)}.items():
            if value is not None:
                if kind != RECEIVED:
                    record.digests[kind, name] = digest(value)
                yield kind, name, value
    for kind, more in ((BUFFER, buffers), (EXPORTED, state.exported or {})):
        yield from ((kind, name, value) for name, value in more.items())


def _is_whole_tensor(value: Any) -> bool:
    """A moment in another form, such as 8-bit codes with their scales, is compared but not sent."""
    return torch.is_tensor(value) and torch_internals.inner_tensors(value) is None


def _checksums(labelled: Iterable[tuple[str, Any]], unreadable: set[str]) -> dict[str, int]:
    """Return a checksum for each entry that is not None, and add the labels of those without one to `unreadable`."""
    found = {}
    for label, value in labelled:
        try:
            if value is not None:
                found[label] = entries.checksum(value)
        except entries.Unreadable:
            unreadable.add(label)
    return found


def _parts(kind: str, name: str, value: torch.Tensor) -> Iterator[Part]:
    for index, part in enumerate(store.parts(value)):
        yield Part(kind, name, value.dtype, value.shape, index * store.PART, bytearray(store.bytes_of(part)))


def read(messages: Iterable[tuple[int, Any]], ranks: int) -> Iterator[StepState]:
    """Yield each step once all ranks have reported it."""
    waiting: list[deque[RankState]] = [deque() for _ in range(ranks)]
    states: deque[dict[str, TensorStore]] = deque([defaultdict(TensorStore)])
    for rank, message in messages:
        if isinstance(message, list):
            for part in message:
                _put(part, states[-1][part.kind])
        if not isinstance(message, RankState):
            continue
        waiting[rank].append(message)
        if rank == 0:
            for tensors in states[-1].values():  # so that findings do not depend on an adapter's order
                tensors.kept = dict(sorted(tensors.kept.items()))
            states.append(defaultdict(TensorStore))
        if all(waiting):
            yield StepState([queue.popleft() for queue in waiting], states.popleft())


def _put(part: Part, tensors: TensorStore) -> None:
    values = torch.frombuffer(part.data, dtype=part.dtype) if part.data else torch.empty(0, dtype=part.dtype)
    if values.numel() == part.shape.numel():
        tensors[part.name] = values.view(part.shape)
        return
    if not part.start:
        tensors.kept[part.name] = tensors.file.empty(part.shape, part.dtype)
    store.flattened(tensors.kept[part.name])[part.start : part.start + len(values)] = values
