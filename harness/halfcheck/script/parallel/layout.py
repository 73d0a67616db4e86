"""Decides which of the ranks' weights are one and the same, and gives each one name that holds on all ranks."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations

import networkx as nx
import torch

from halfcheck.judge.gradient import sketches
from halfcheck.judge.gradient.likeness import are_close, ratio
from halfcheck.record.parallel import BY_RANK, Axis, Group
from halfcheck.record.step import ShardKey, StepRecord
from halfcheck.replay.sketch import ShardSketch
from halfcheck.script.parallel.edits import after_edits
from halfcheck.script.parallel.plan import ReplayPlan
from halfcheck.script.parallel.readings import PairReader
from halfcheck.words import some

Held = tuple[int, str]  # a rank, and its own name for a weight
Link = tuple[Held, Held]
Shares = list[Mapping[str, torch.Tensor]]  # for each rank, the sketch of its share in each true gradient


@dataclass(frozen=True)
class WeightLayout:
    names: list[dict[str, str]]
    """For each rank, the common name of each of its weights."""
    holders: dict[str, Group]
    undecided: set[str]


@dataclass
class _Links:
    """The pairs of weights on two ranks that hold equal values, by what the forward passes say of them."""

    copies: set[Link] = field(default_factory=set)
    undecided: set[Link] = field(default_factory=set)
    beside_shards: set[Link] = field(default_factory=set)
    """Shards as a rule. But each rank may add a fraction of one bias to its partial sum."""
    unread: set[Link] = field(default_factory=set)


class LayoutFinder:
    """Remembers the copies, since a fault makes them differ from the next step on."""

    def __init__(self) -> None:
        self._copies: set[Link] = set()

    def find(
        self, plan: ReplayPlan, axes: list[Axis], records: list[StepRecord], shares: Shares, rounding: float
    ) -> WeightLayout:
        """Gradients count as equal if they differ by no more than the share `rounding`."""
        held = [(rank, name) for rank, record in enumerate(records) for name in _names_of(record, plan)]
        links = _links(plan, axes, records)
        undecided = links.undecided
        self._copies |= links.copies
        known = [*self._copies, *links.unread]
        gradients = _ClassGradients(_classes(held, known), records, shares, rounding)
        by_gradient = gradients.copies_among(undecided | gradients.with_equal_shares(links.beside_shards))
        self._copies |= by_gradient
        classes = _classes(held, [*known, *by_gradient])
        common = _common_names(classes)
        names: list[dict[str, str]] = [{} for _ in records]
        for (rank, name), new in common.items():
            names[rank][name] = new
        holders = {common[each[0]]: tuple(sorted({rank for rank, _ in each})) for each in classes}
        parted = (link for link in undecided if link[0] in common and common[link[0]] != common.get(link[1]))
        is_pipeline = {link: any(_is_stage_pair(axis, link) for axis in axes) for link in parted}
        open_names = {
            link[0][1] for link, is_staged in is_pipeline.items() if not is_staged or _is_drawn(plan, link[0])
        }
        return WeightLayout(names, holders, open_names)


def _names_of(record: StepRecord, plan: ReplayPlan) -> list[str]:
    return list(dict.fromkeys([*record.weights.shapes, *plan.graphs[record.rank].holdings]))


def _links(plan: ReplayPlan, axes: list[Axis], records: list[StepRecord]) -> _Links:
    links = _Links()
    for rank, graph in enumerate(plan.graphs):
        links.copies.update(((group[0], name), (rank, name)) for name, group in graph.declared.items())
    for axis in axes:
        for one, other in (pair for group in axis.groups for pair in combinations(group, 2)):
            if axis.role == "pipeline":
                for link, is_tied in _between_stages(plan, one, other):
                    (links.copies if is_tied else links.undecided).add(link)
                continue
            readings = {} if axis.role == "data" else PairReader(plan, one, other).readings
            for name in _names_of(records[one], plan):
                link = (one, name), (other, name)
                own, theirs = _digests(records[one], name), _digests(records[other], name)
                readers = sum(name in plan.graphs[rank].holdings for rank in (one, other))
                is_dealt_out = name in readings and own.keys().isdisjoint(theirs) and bool(own or theirs)
                if axis.role == "data" or is_dealt_out or readings.get(name) == "copy":
                    links.copies.add(link)
                elif readings.get(name) == "undecided" and other not in plan.graphs[one].declared.get(name, ()):
                    links.undecided.add(link)
                elif readings.get(name) == "shard":
                    links.beside_shards.add(link)
                elif readers < 2 and own == theirs:
                    (links.undecided if readers else links.unread).add(link)
    return links


def _between_stages(plan: ReplayPlan, one: int, other: int) -> Iterator[tuple[Link, bool]]:
    """Yield the equal weights of two stages, each with whether it is an embedding on one and a head on the other."""
    by_values = defaultdict(list)
    for name, weight in plan.graphs[other].holdings.items():
        by_values[weight.checksum, weight.shape].append((name, weight))
    for name, weight in plan.graphs[one].holdings.items():
        for their_name, theirs in by_values[weight.checksum, weight.shape]:
            yield (
                ((one, name), (other, their_name)),
                weight.is_looked_up != theirs.is_looked_up and not weight.is_uniform,
            )


def _digests(record: StepRecord, name: str) -> dict[ShardKey, int]:
    return {key: digest for key, digest in record.weights.digests_before.items() if key[0] == name}


def _is_stage_pair(axis: Axis, link: Link) -> bool:
    return axis.role == "pipeline" and axis.joins(link[0][0], link[1][0])


def _is_drawn(plan: ReplayPlan, held: Held) -> bool:
    return not plan.graphs[held[0]].holdings[held[1]].is_uniform


def _classes(held: list[Held], links: Iterable[Link]) -> list[list[Held]]:
    graph = nx.Graph()
    graph.add_nodes_from(held)
    graph.add_edges_from(link for link in links if link[0] in graph and link[1] in graph)
    return [sorted(each) for each in nx.connected_components(graph)]


def _common_names(classes: list[list[Held]]) -> dict[Held, str]:
    """A weight has the name that its first rank gives it, with its ranks if another weight has that name too."""
    uses = Counter(each[0][1] for each in classes)
    common: dict[Held, str] = {}
    for members in classes:
        name, ranks = members[0][1], [str(rank) for rank, _ in members]
        if uses[name] > 1:
            name += f"{BY_RANK} {ranks[0]}" if len(ranks) == 1 else f"{BY_RANK}s {some(ranks, 2)}"
        common |= dict.fromkeys(members, name)
    return common


class _ClassGradients:
    """The applied and the true gradient of each class of weights that are known to be one."""

    def __init__(self, classes: list[list[Held]], records: list[StepRecord], shares: Shares, rounding: float) -> None:
        self._rounding = rounding
        self._first = {held: members[0] for members in classes for held in members}
        ranks: list[dict[ShardKey, ShardSketch | None]] = [
            {(str(self._first[rank, key[0]]), *key[1:]): shard for key, shard in after_edits(record).items()}
            for rank, record in enumerate(records)
        ]
        joined = sketches.join(ranks)
        self._applied = {first: joined[str(first)] for first in self._first.values() if str(first) in joined}
        self._true: dict[Held, torch.Tensor] = {}
        for (rank, name), first in self._first.items():
            if name in shares[rank]:
                self._true[first] = self._true.get(first, 0) + shares[rank][name]

    def with_equal_shares(self, links: set[Link]) -> set[Link]:
        present = (link for link in links if set(link) <= self._first.keys())
        return {link for link in present if self._are_equal(self._true, *(self._first[end] for end in link))}

    def copies_among(self, undecided: set[Link]) -> set[Link]:
        """Return the links whose two ends the script treats as one weight: it gives both the sum of their gradients."""
        ends = {
            link: (self._first[link[0]], self._first[link[1]]) for link in undecided if set(link) <= self._first.keys()
        }
        alike = {link: pair for link, pair in ends.items() if self._are_equal(self._applied, *pair)}
        # If both ends have the same share, only the size of the gradient tells whether it is one share or their sum.
        symmetric = {link: pair for link, pair in alike.items() if self._are_equal(self._true, *pair)}
        sizes = {
            held: len(each) for each in nx.connected_components(nx.Graph(list(symmetric.values()))) for held in each
        }
        ratios = {
            held: ratio(self._applied[held], self._true[held]) for held in self._applied.keys() & self._true.keys()
        }
        ratios = {held: each for held, each in ratios.items() if 0 < each < math.inf}
        doubted = {held for pair in ends.values() for held in pair}
        settled = [each for held, each in ratios.items() if held not in doubted]
        # Only where the shares are equal is a gradient a multiple of one share.
        least = min((each for held, each in ratios.items() if held in sizes), default=1.0)
        usual = statistics.median(settled) if settled else least
        single = {link for link, (held, _) in symmetric.items() if ratios.get(held, 0) < usual * math.sqrt(sizes[held])}
        return alike.keys() - single

    def _are_equal(self, gradients: Mapping[Held, torch.Tensor], one: Held, other: Held) -> bool:
        if one not in gradients or other not in gradients or not gradients[one].any():
            return False
        return are_close(gradients[one], gradients[other], self._rounding)
