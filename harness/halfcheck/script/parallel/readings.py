"""Reads from two ranks' forward passes whether a weight that is equal on both is one weight, or two shards.

Weights that differ are shards. Equal ones are copies as a rule, but not if they are equal only for the way in which
they were made: a bias of zeros beside a sharded matrix, or shards that were drawn from one seed.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from halfcheck.record.parallel import SUMMING, Holding, LayerNode, Message, ReceivedMessage, SentMessage
from halfcheck.script.parallel.plan import ReplayPlan

Reading = Literal["copy", "undecided", "shard"]
BY_STRENGTH: list[Reading] = ["copy", "undecided", "shard"]  # of a weight in several layers, the last one holds


@dataclass(frozen=True)
class Features:
    """What lies behind an activation since the last exchange between the two ranks."""

    from_shards: bool = False
    from_undecided: bool = False
    is_routed: bool = False
    """It has crossed one all-to-all and not yet its reverse, as tokens on their way to an expert have."""


class PairReader:
    """Walks the graph of `rank`, which shares a group with `other`."""

    def __init__(self, plan: ReplayPlan, rank: int, other: int) -> None:
        self.readings: dict[str, Reading] = {}
        self._plan, self._rank, self._other = plan, rank, other
        self._nodes, self._own = plan.graphs[rank].nodes, plan.graphs[rank].holdings
        theirs = plan.graphs[other].holdings
        self._shards = {name for name, each in self._own.items() if name not in theirs or each != theirs[name]}
        self._sends: dict[object, list[int]] = defaultdict(list)
        self._features: dict[int, Features] = {}
        self._doubted: set[int] = set()
        for at in sorted(at for part in plan.rounds for owner, at in part if owner == rank):
            self._follow(at)

    def _follow(self, at: int) -> None:
        node = self._nodes[at]
        behind = [self._features.get(each, Features()) for each in self._before(at)]
        features = Features(*(any(flags) for flags in zip(*(vars(each).values() for each in behind), strict=True)))
        if isinstance(node, LayerNode):
            features = self._read_layer(node, features)
        elif isinstance(node, SentMessage):
            self._sends[_which(node)].append(at)
            if self._joins_both(node) and not features.from_shards and self._expects_shards(node):
                self._doubt_behind(at)
        elif isinstance(node, ReceivedMessage) and self._joins_both(node):
            features = Features(is_routed=features.is_routed != (node.exchange.kind == "all-to-all"))
        self._features[at] = features

    def _before(self, at: int) -> list[int]:
        """A receive stands for what the other ranks have sent, which is of the same kind as what this one has."""
        node = self._nodes[at]
        return self._sends[_which(node)] if isinstance(node, ReceivedMessage) else node.after

    def _read_layer(self, layer: LayerNode, features: Features) -> Features:
        has_shard = not self._shards.isdisjoint(layer.weights)
        equal = [name for name in layer.weights if name in self._own and name not in self._shards]
        readings = {name: self._reading(name, self._own[name], features, has_shard) for name in equal}
        if "undecided" in readings.values():
            readings = dict.fromkeys(readings, "undecided")
        for name, reading in readings.items():
            self._note(name, reading)
        is_undecided = features.from_undecided or "undecided" in readings.values()
        return Features(features.from_shards or has_shard, is_undecided, features.is_routed)

    def _reading(self, name: str, weight: Holding, features: Features, has_shard: bool) -> Reading:
        is_own = features.from_shards or features.from_undecided
        module = name.rpartition(".")[0]
        is_beside_shard = is_own and any(each.rpartition(".")[0] == module for each in self._shards)
        if weight.is_shared_by_heads:
            return "copy"
        if has_shard or is_beside_shard:
            return "shard" if weight.is_uniform else "undecided"
        if features.is_routed:
            return "undecided"
        if len(weight.shape) > 1:
            return "undecided" if weight.is_uniform or is_own else "copy"
        return "undecided" if weight.is_uniform and is_own else "copy"

    def _expects_shards(self, sent: SentMessage) -> bool:
        """Tell whether an exchange is one that tensor parallelism makes, and the other kinds do not."""
        exchange = sent.exchange
        if exchange.kind == "all-gather":
            theirs = (node for node in self._plan.graphs[self._other].nodes if isinstance(node, SentMessage))
            return any(_which(node) == _which(sent) and node.exchange.checksum == exchange.checksum for node in theirs)
        own, other = (
            str([node.backward.loss.value for node in self._plan.losses_of(rank).values()])
            for rank in (self._rank, self._other)
        )
        is_statistic = exchange.kind == "all-reduce" and (sent.size == 1 or own != other)
        return exchange.kind in SUMMING and not is_statistic

    def _doubt_behind(self, at: int) -> None:
        pending = [at]
        while pending:
            node = self._nodes[at := pending.pop()]
            if at in self._doubted or (isinstance(node, ReceivedMessage) and self._joins_both(node)):
                continue
            self._doubted.add(at)
            pending += self._before(at)
            for name in node.weights if isinstance(node, LayerNode) else ():
                if name in self.readings:
                    self._note(name, "undecided")

    def _note(self, name: str, reading: Reading) -> None:
        self.readings[name] = max(reading, self.readings.get(name, reading), key=BY_STRENGTH.index)

    def _joins_both(self, message: Message) -> bool:
        return self._other in message.exchange.ranks


def _which(message: Message) -> object:
    return message.exchange.ranks, message.exchange.number
