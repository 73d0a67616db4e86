"""Reads a call of one of torch's collectives: which elements this rank sends to whom, and what it receives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from halfcheck import torch_internals
from halfcheck.record.parallel import SEND, Group
from halfcheck.tape.tape import flat

RECEIVE = "receive"
# A collective's kind follows from the first of these words that its name has.
KINDS = {
    "reducescatter": "reduce-scatter",
    "allreduce": "all-reduce",
    "allgather": "all-gather",
    "alltoall": "all-to-all",
    "broadcast": "broadcast",
    "gather": "gather",
    "scatter": "scatter",
    "reduce": "reduce",
    "send": SEND,
    "recv": RECEIVE,
}
REDUCTIONS = ("sum", "avg", "max", "min")


class TensorPart(NamedTuple):
    """Consecutive elements of a tensor, as if it were flattened."""

    tensor: torch.Tensor
    start: int
    length: int


@dataclass
class Transfer:
    """What one collective does with one tensor. Peers are given by their global ranks."""

    sends: dict[int, TensorPart] = field(default_factory=dict)
    receives: list[tuple[torch.Tensor, dict[int, int]]] = field(default_factory=list)
    """Each result, with the number of elements that come from each peer. They are joined, or else reduced."""


@dataclass(frozen=True)
class Collective:
    """One call, with its arguments by name."""

    kind: str
    ranks: Group
    arguments: dict[str, Any]
    is_functional: bool
    """The call returns new tensors, and autograd knows of it."""

    @classmethod
    def of(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> "Collective | None":
        """Return None for an operator that moves no values, such as a barrier."""
        name = func.overloadpacket.__name__
        kind = next((kind for word, kind in KINDS.items() if word in name.replace("_", "")), None)
        if kind is None:
            return None
        names = (argument.name for argument in torch_internals.operator_schema(func).arguments)
        arguments = dict(zip(names, args, strict=False)) | kwargs
        group = torch_internals.process_group(arguments.get("process_group", arguments.get("group_name")))
        return cls(kind, tuple(dist.get_process_group_ranks(group)), arguments, func.namespace != "c10d")

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [x for x in flat(flat(self.arguments.values())) if torch.is_tensor(x)]

    @property
    def reduction(self) -> str | None:
        """How the received elements are combined. It is None if they are joined end to end."""
        given = self.arguments.get("reduce_op")
        if given is None or isinstance(given, str):
            return given and given.lower()
        return next((name for name in REDUCTIONS if getattr(dist.ReduceOp, name.upper()).value == given.op()), "other")

    @property
    def peer(self) -> int | None:
        """The root of the collective, or the other end of a send."""
        index = next((self.arguments[key] for key in ("root_rank", "src", "dst") if key in self.arguments), None)
        return None if index is None else self.ranks[index]

    def transfers(self, result: Any = None) -> Iterator[Transfer]:
        """Yield a transfer for each of the call's tensors. A functional call needs its `result` for that."""
        inputs, outputs = self._argument("input"), self._argument("output")
        in_place = self._argument("tensors")
        if self.is_functional:
            outputs = list(flat([result]))
        if self.kind in ("gather", "scatter"):  # only the root has the list
            inputs, outputs = inputs or [[]], outputs or [[]]
        elif self.kind == "all-to-all" and len(outputs) > 1:
            inputs, outputs = [inputs], [outputs]
        elif "output_lists" in self.arguments:
            outputs = [list(each) for each in zip(*outputs, strict=True)]
        for source, target in zip(inputs or in_place, outputs or in_place, strict=True):
            yield TRANSFERS[self.kind](self, source, target)

    def _argument(self, word: str) -> list[Any]:
        given: Any = next((x for key, x in self.arguments.items() if key.startswith(word) and "split" not in key), [])
        return [given] if torch.is_tensor(given) else list(given)


def _whole(tensor: torch.Tensor) -> TensorPart:
    return TensorPart(tensor, 0, tensor.numel())


def _lengths(tensor: torch.Tensor, ranks: Group, rows: list[int] | None) -> list[int]:
    if not rows:
        return [tensor.numel() // len(ranks)] * len(ranks)
    return [count * tensor.shape[1:].numel() for count in rows]


def _split(source: Any, ranks: Group, rows: list[int] | None = None) -> dict[int, TensorPart]:
    """Deal a list of tensors, or the parts of one tensor, out to the ranks."""
    if not torch.is_tensor(source):
        return dict(zip(ranks, map(_whole, source), strict=False))
    lengths = _lengths(source, ranks, rows)
    places = zip(ranks, accumulate(lengths, initial=0), lengths, strict=False)
    return {rank: TensorPart(source, start, length) for rank, start, length in places}


def _joined(target: Any, ranks: Group, rows: list[int] | None = None) -> list[tuple[torch.Tensor, dict[int, int]]]:
    if torch.is_tensor(target):
        return [(target, dict(zip(ranks, _lengths(target, ranks, rows), strict=True)))]
    return [(tensor, {rank: tensor.numel()}) for rank, tensor in zip(ranks, target, strict=False)]


def _from_each(target: torch.Tensor, ranks: Group) -> list[tuple[torch.Tensor, dict[int, int]]]:
    return [(target, dict.fromkeys(ranks, target.numel()))]


def _root(call: Collective) -> Group:
    assert call.peer is not None
    return (call.peer,)


def _all_reduce(call: Collective, source: Any, target: Any) -> Transfer:
    return Transfer(dict.fromkeys(call.ranks, _whole(source)), _from_each(target, call.ranks))


def _reduce(call: Collective, source: Any, target: Any) -> Transfer:
    receives = _from_each(target, call.ranks) if call.peer == dist.get_rank() else []
    return Transfer(dict.fromkeys(_root(call), _whole(source)), receives)


def _reduce_scatter(call: Collective, source: Any, target: Any) -> Transfer:
    return Transfer(_split(source, call.ranks), _from_each(target, call.ranks))


def _all_gather(call: Collective, source: Any, target: Any) -> Transfer:
    return Transfer(dict.fromkeys(call.ranks, _whole(source)), _joined(target, call.ranks))


def _gather(call: Collective, source: Any, target: Any) -> Transfer:
    return Transfer(dict.fromkeys(_root(call), _whole(source)), _joined(target, call.ranks))


def _scatter(call: Collective, source: Any, target: Any) -> Transfer:
    return Transfer(_split(source, call.ranks), _from_each(target, _root(call)))


def _broadcast(call: Collective, source: Any, target: Any) -> Transfer:
    sends = dict.fromkeys(call.ranks, _whole(source)) if call.peer == dist.get_rank() else {}
    return Transfer(sends, _from_each(target, _root(call)))


def _all_to_all(call: Collective, source: Any, target: Any) -> Transfer:
    sends = _split(source, call.ranks, call.arguments.get("input_split_sizes"))
    return Transfer(sends, _joined(target, call.ranks, call.arguments.get("output_split_sizes")))


TRANSFERS: dict[str, Callable[[Collective, Any, Any], Transfer]] = {
    "all-reduce": _all_reduce,
    "reduce": _reduce,
    "reduce-scatter": _reduce_scatter,
    "all-gather": _all_gather,
    "gather": _gather,
    "scatter": _scatter,
    "broadcast": _broadcast,
    "all-to-all": _all_to_all,
}
