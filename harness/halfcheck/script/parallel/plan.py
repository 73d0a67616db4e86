"""Matches each receive with its send, and cuts the step into rounds that the ranks can replay in step."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import networkx as nx

from halfcheck.errors import NoReference
from halfcheck.record.parallel import SEND, LossNode, Message, Node, RankGraph, ReceivedMessage, SentMessage
from halfcheck.script.messages import Round

NodeId = tuple[int, int]  # a rank, and an index among its nodes


@dataclass(frozen=True)
class ReplayPlan:
    """What the losses of one step depend on, over all ranks."""

    graphs: list[RankGraph]
    senders: dict[NodeId, NodeId]
    """The send of each receive that matters."""
    rounds: list[list[NodeId]]
    """The nodes of each round, in an order in which they can run."""

    @classmethod
    def of(cls, graphs: list[RankGraph]) -> "ReplayPlan":
        """Raise NoReference if the ranks could not keep in step."""
        nodes = {(rank, at): node for rank, graph in enumerate(graphs) for at, node in enumerate(graph.nodes)}
        senders = _match(nodes)
        flow = nx.DiGraph()
        flow.add_nodes_from(nodes)
        flow.add_edges_from(
            ((rank, earlier), (rank, at)) for (rank, at), node in nodes.items() for earlier in node.after
        )
        flow.add_edges_from((sender, receiver) for receiver, sender in senders.items())
        flow.add_edges_from((key, "loss") for key, node in nodes.items() if isinstance(node, LossNode))
        needed = nx.ancestors(flow, "loss") if "loss" in flow else set()
        _require_both_ends(nodes, needed, senders)
        flow = nx.DiGraph(flow.subgraph(needed))
        parts = sorted(nx.weakly_connected_components(flow), key=min)
        rounds = [_in_order(nx.DiGraph(flow.subgraph(part))) for part in parts]
        return cls(graphs, {key: sender for key, sender in senders.items() if key in needed}, rounds)

    def __getitem__(self, key: NodeId) -> Node:
        return self.graphs[key[0]].nodes[key[1]]

    def message(self, key: NodeId) -> Message:
        assert isinstance(node := self[key], Message)
        return node

    def nodes(self, kind: type) -> Iterator[tuple[NodeId, Any]]:
        """Yield the nodes of one class that matter."""
        return ((key, self[key]) for part in self.rounds for key in part if isinstance(self[key], kind))

    def losses_of(self, rank: int) -> dict[int, LossNode]:
        return {at: node for at, node in enumerate(self.graphs[rank].nodes) if isinstance(node, LossNode)}

    def rounds_by_rank(self) -> list[list[Round]]:
        """Every rank gets every round, even an empty one, so that rounds have the same numbers everywhere."""
        routes = {}
        for tag, (receiver, sender) in enumerate(self.senders.items()):
            routes[receiver], routes[sender] = (sender[0], tag), (receiver[0], tag)
        by_rank: list[list[Round]] = [[Round({}, []) for _ in self.rounds] for _ in self.graphs]
        for number, part in enumerate(self.rounds):
            for rank, at in part:
                if (rank, at) in routes:
                    by_rank[rank][number].routes[at] = routes[rank, at]
                elif isinstance(self[rank, at], LossNode):
                    by_rank[rank][number].losses.append(at)
        return by_rank


def _match(nodes: dict[NodeId, Node]) -> dict[NodeId, NodeId]:
    """Return the send of each receive that needs a gradient. Messages that look alike arrive in their order."""
    waiting: dict[object, list[NodeId]] = defaultdict(list)
    for key, node in nodes.items():
        if isinstance(node, SentMessage):
            waiting[_address(node, node.peer)].append(key)
    senders = {}
    for key, node in nodes.items():
        if isinstance(node, ReceivedMessage):
            candidates = waiting[_address(node, key[0])]
            if sender := next((each for each in candidates if node.peer in (None, each[0])), None):
                candidates.remove(sender)
                if node.needs_gradient:
                    senders[key] = sender
    return senders


def _address(message: Message, receiver: int | None) -> object:
    exchange = message.exchange
    which = exchange.checksum if exchange.kind == SEND else (exchange.ranks, exchange.number, message.lane)
    return exchange.kind, which, message.size, receiver


def _require_both_ends(nodes: dict[NodeId, Node], needed: set[NodeId], senders: dict[NodeId, NodeId]) -> None:
    """A plain receive may do without its send, since the rank has kept what it got."""
    received = set(senders.values())
    for key, node in nodes.items():
        if isinstance(node, ReceivedMessage) and key in needed and key not in senders and node.exchange.kind != SEND:
            raise NoReference(
                f"the ranks cannot replay the step together: rank {node.peer} has taped nothing for the "
                f"{node.exchange.kind} that rank {key[0]} makes at {node.exchange.place}"
            )
        if isinstance(node, SentMessage) and node.is_continued and key not in received:
            raise NoReference(
                f"the ranks cannot replay the step together: rank {key[0]} starts a backward pass from what it sends "
                f"at {node.exchange.place}, and rank {node.peer} has no forward pass from it before its own step"
            )


def _in_order(flow: nx.DiGraph) -> list[NodeId]:
    """A rank runs its nodes one after the other, and waits at each receive."""
    flow.add_edges_from((one, other) for one, other in pairwise(sorted(flow)) if one[0] == other[0])
    if not nx.is_directed_acyclic_graph(flow):
        raise NoReference(
            "the ranks cannot replay the step together: they start their collectives in different orders, so each "
            "would wait for another"
        )
    return list(nx.lexicographical_topological_sort(flow, key=lambda key: key[::-1]))
