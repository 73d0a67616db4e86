"""Compares the optimizers of a script's ranks, on the parts of the weights that two of them both hold and update."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

from halfcheck.record.optimizer_state import Entry, StateDigests
from halfcheck.record.step import StepRecord


@dataclass(frozen=True)
class Replicas:
    """Two ranks that have updated the same shard of some weights in one step."""

    earlier_rank: int
    rank: int
    earlier: StateDigests
    later: StateDigests
    weights: set[str]
    are_whole: bool
    """Neither holds or updates anything that the other does not, so what belongs to no weight is replicated too."""

    @property
    def have_the_same_gradients(self) -> bool:
        return all(self.earlier.gradients[name] == self.later.gradients[name] for name in self.weights)

    def unequal_before(self) -> list[Entry]:
        return self._unequal(self.earlier.before, self.later.before)

    def unequal_after(self) -> list[Entry]:
        return self._unequal(self.earlier.after, self.later.after)

    def _unequal(self, one: dict[Entry, int], other: dict[Entry, int]) -> list[Entry]:
        """Return the replicated entries that differ, or that only one of the two has."""
        return [entry for entry in one | other if self._is_replicated(entry) and one.get(entry) != other.get(entry)]

    def _is_replicated(self, entry: Entry) -> bool:
        return self.are_whole if entry.weight is None else entry.weight in self.weights


def replicas_in(records: list[StepRecord]) -> Iterator[Replicas]:
    """Yield each such pair of ranks. There is none where the weights or their updates are shared out among them."""
    for one, other in combinations(records, 2):
        if not (one.state_digests and other.state_digests):
            continue
        shards, their_shards = one.weights.digests.keys(), other.weights.digests.keys()
        updated, their_updated = one.state_digests.gradients.keys(), other.state_digests.gradients.keys()
        if weights := {name for name, _, _ in shards & their_shards} & updated & their_updated:
            are_whole = shards == their_shards and updated == their_updated
            yield Replicas(one.rank, other.rank, one.state_digests, other.state_digests, weights, are_whole)


def labels(entries: list[Entry]) -> list[str]:
    return list(dict.fromkeys(entry.label for entry in entries))
