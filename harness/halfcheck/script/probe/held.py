"""The tensors that an optimizer updates on one rank, as they were when a step began and as they are now."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import torch

from halfcheck.record.step import ShardKey
from halfcheck.script.framework import Piece
from halfcheck.script.probe.names import Names
from halfcheck.script.probe.recorder import Leaf
from halfcheck.spec.precision import HALF, is_finite
from halfcheck.spec.state_kinds import MASTER
from halfcheck.tensors.store import FileTensor, LazyTensor, TensorFile, load
from halfcheck.tensors.values import digest, is_empty, local, same

Held = dict[torch.Tensor, list[Piece]]


def weights_in(held: Held) -> dict[Hashable, torch.Size]:
    return {piece.weight: piece.shape for pieces in held.values() for piece in pieces}


class Snapshot:
    def __init__(self, held: Held, state: Callable[[torch.Tensor], Mapping[str, Any]], names: Names) -> None:
        self._held, self._state, self._names = held, state, names
        file = TensorFile()
        self.masters = {tensor: file.copy(local(tensor)) for tensor in held}
        self._digests, self._counts = self._state_digests(), self._step_counts()
        moments = any(key.startswith("exp_avg") for tensor in held for key in state(tensor))
        counted = [tensor for tensor, count in self._counts.items() if count == 1]
        self.dummy_step = self.name(counted[0]) if counted and moments and not self._digests else None
        """A weight whose count was 1, while all moments were zero."""

    def name(self, tensor: torch.Tensor) -> str:
        return self._names[max(self._held[tensor], key=lambda piece: piece.length > 0).weight]

    def by_span(self, tensors: Mapping[torch.Tensor, LazyTensor | None]) -> dict[ShardKey, Any]:
        pieces = ((piece, value) for tensor, value in tensors.items() for piece in self._held[tensor] if piece.length)
        return {(self._names[x.weight], x.start, x.length): None if own is None else _run(x, own) for x, own in pieces}

    def master_digests(self, before: bool) -> dict[ShardKey, int]:
        found = {}
        for tensor, pieces in self._held.items():
            for x in (piece for piece in pieces if piece.length):
                value = _run(x, self.masters[tensor]) if before else x.of(local(tensor))
                found[self._names[x.weight], x.start, x.length] = digest(value)
        return found

    def changes(self) -> Iterator[tuple[str, str]]:
        """Yield the kind and the weight of each tensor that is no longer as it was."""
        yield from ((MASTER, self.name(x)) for x, before in self.masters.items() if not same(before, local(x)))
        for (kind, tensor), now in self._state_digests().items():
            if now != self._digests.get((kind, tensor)):
                yield kind, self.name(tensor)

    def not_finite(self) -> Iterator[tuple[str, str]]:
        return ((kind, self.name(tensor)) for kind, tensor, value in self._tensors() if not is_finite(value))

    def overcounted(self) -> Iterator[tuple[str, str]]:
        """Yield each weight whose step count has advanced by more than 1, with a sentence."""
        for tensor, count in self._step_counts().items():
            if count > (due := self._counts.get(tensor, 0) + 1):
                yield self.name(tensor), f"its step count is {count}, not {due}"

    def compare_with(self, leaves: Iterable[Leaf], last_step: int) -> tuple[list[str], dict[str, int]]:
        """Return the weights that no leaf has at the masters' values, and a digest of each that is a copy."""
        masters = {piece.weight: (tensor, piece) for tensor, pieces in self._held.items() for piece in pieces}
        current: dict[Hashable, bool] = {}
        digests: dict[str, int] = {}
        for leaf in leaves:
            for piece in (x for x in leaf.pieces if x.weight in masters and x.length == x.shape.numel()):
                tensor, part = masters[piece.weight]
                # The script may move a weight of its own between the passes and the step, as SAM does.
                fresh = leaf.tensor is tensor and leaf.steps_before > last_step
                got, own = _run(piece, leaf.value), slice(part.start, part.start + part.length)
                matches = fresh or _is_cast_of(got[own], load(_run(part, self.masters[tensor])))
                current[piece.weight] = current.get(piece.weight, False) or matches
                if leaf.tensor is not tensor:
                    digests.setdefault(self._names[piece.weight], digest(got))
        return [self._names[weight] for weight in masters if not current.get(weight, True)], digests

    def _state_digests(self) -> dict[tuple[str, torch.Tensor], int]:
        """State that is all zeros counts as none, since optimizers create theirs at different times."""
        kept = ((kind, tensor, value) for kind, tensor, value in self._tensors() if kind not in (MASTER, "step"))
        return {(kind, tensor): digest(value) for kind, tensor, value in kept if not is_empty(value)}

    def _step_counts(self) -> dict[torch.Tensor, int]:
        counts = {tensor: self._state(tensor).get("step") for tensor in self._held}
        return {tensor: int(count) for tensor, count in counts.items() if count is not None}

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        for tensor in self._held:
            for kind, value in {MASTER: tensor, **self._state(tensor)}.items():
                if torch.is_tensor(value) and value.is_floating_point():
                    yield str(kind), tensor, local(value)


def _run(piece: Piece, kept: LazyTensor) -> LazyTensor:
    """Return a piece of a tensor, on the CPU and apart from the rest."""
    return kept.run(piece.offset, piece.length) if isinstance(kept, FileTensor) else piece.of(kept).to("cpu", copy=True)


def _is_cast_of(got: torch.Tensor, master: torch.Tensor) -> bool:
    """Weights may also travel in half precision, and be widened again."""
    return any(same(got, master.to(way).to(got.dtype)) for way in (got.dtype, *HALF))
