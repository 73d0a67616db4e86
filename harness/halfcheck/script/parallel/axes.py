"""Finds the mesh of a step: which ranks work together, and in which way."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations

import networkx as nx

from halfcheck.record.parallel import SEND, Axis, BackwardExchange, Exchange, Group, LayerNode, ReceivedMessage, Role
from halfcheck.script.parallel.plan import NodeId, ReplayPlan


def joined(groups: Iterable[Iterable[int]]) -> list[Group]:
    """Return the groups that result if all which share a rank are made one."""
    links = nx.Graph()
    for group in groups:
        nx.add_star(links, group)
    return sorted(tuple(sorted(each)) for each in nx.connected_components(links))


def model_axes(plan: ReplayPlan, names: dict[Group, str]) -> list[Axis]:
    """Return the axes along which forward passes cross ranks. `names` has the groups that the script has named."""
    kinds: dict[Group, set[str]] = defaultdict(set)
    stages: list[Group] = []
    rings: list[Group] = []
    for key, node in plan.nodes(ReceivedMessage):
        if node.exchange.kind != SEND:
            kinds[node.exchange.ranks].add(node.exchange.kind)
        elif sender := plan.senders.get(key):
            pair = (sender[0], key[0])
            (rings if node.exchange.function and _are_alike(plan, pair) else stages).append(pair)
    for _, node in plan.nodes(BackwardExchange):
        if node.exchange.kind not in (SEND, "receive"):
            kinds[node.exchange.ranks].add(node.exchange.kind)
    for group in (*joined(rings), *(group for graph in plan.graphs for group in graph.axes)):
        kinds[group].add("")
    by_role: dict[tuple[Role, str, int], list[Group]] = defaultdict(list)
    for group in sorted(each for each in kinds if len(each) > 1):
        by_role[_role(plan, group, kinds[group]), names.get(group, ""), len(group)].append(group)
    for group in joined(stages):
        by_role["pipeline", names.get(group, ""), len(group)].append(group)
    return [Axis(role, tuple(groups), name) for (role, name, _), groups in by_role.items()]


def replicas(axes: list[Axis], ranks: int) -> list[Group]:
    return joined([*([rank] for rank in range(ranks)), *(group for axis in axes for group in axis.groups)])


def data_axis(parts: list[Group], names: dict[Group, str]) -> list[Axis]:
    """Return the axis that joins the ranks which have the same place in each replica, if there are several replicas."""
    groups = tuple(zip(*parts, strict=False))
    return [Axis("data", groups, names.get(groups[0], ""))] if len(parts) > 1 else []


def course(plan: ReplayPlan, names: list[dict[str, str]]) -> list[str | Exchange]:
    """Return the weights and the exchanges of each round that brings a new weight, in the order in which they run."""
    events: list[str | Exchange] = []
    for part in plan.rounds:
        own = list(_events(plan, part, names))
        if not {each for each in own if isinstance(each, str)} <= set(events):
            events += own
    return events


def _events(plan: ReplayPlan, part: list[NodeId], names: list[dict[str, str]]) -> Iterator[str | Exchange]:
    """Each rank that takes part in an exchange has nodes for it, and the first one stands for all."""
    seen = set()
    for key in part:
        node, rank = plan[key], key[0]
        if isinstance(node, LayerNode):
            yield from (names[rank][name] for name in node.weights)
        elif isinstance(node, BackwardExchange) and rank == node.exchange.ranks[0]:
            yield node.exchange
        elif isinstance(node, ReceivedMessage) and key in plan.senders:
            exchange = plan.message(plan.senders[key]).exchange
            if (which := (exchange.kind, exchange.ranks, exchange.number)) not in seen:
                seen.add(which)
                yield exchange


def _are_alike(plan: ReplayPlan, group: Group) -> bool:
    """Tell whether these ranks have weights of the same names and shapes, and all have a loss or none has."""
    shapes = [{name: each.shape for name, each in plan.graphs[rank].holdings.items()} for rank in group]
    return all(each == shapes[0] for each in shapes) and len({bool(plan.losses_of(rank)) for rank in group}) == 1


def _role(plan: ReplayPlan, group: Group, kinds: set[str]) -> Role:
    pairs = combinations((plan.graphs[rank].holdings for rank in group), 2)
    is_split = any(one[name] != other[name] for one, other in pairs for name in one.keys() & other.keys())
    is_summed = bool(kinds & {"all-reduce", "reduce-scatter"})
    losses = {str([node.backward.loss.value for node in plan.losses_of(rank).values()]) for rank in group}
    if is_split and "all-to-all" in kinds and len(losses) > 1:
        return "expert"
    return "tensor" if is_split or (is_summed and len(losses) == 1) else "context"
