"""Finds the weights of a shared model that several ranks hold as copies, and compares the gradients of those."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

import torch

from halfcheck.judge.gradient.likeness import are_close
from halfcheck.record.parallel import Axis
from halfcheck.record.step import ShardKey, StepRecord
from halfcheck.spec.precision import is_finite

Pair = tuple[torch.Tensor | None, torch.Tensor | None]  # None stands for no gradient


def pairs_of_copies(records: list[StepRecord], in_replicas: bool = False) -> Iterator[tuple[str, Axis, Pair]]:
    """Yield each weight of which two ranks hold the same part, with their axis and their gradients.

    The two ranks belong to one replica, or with `in_replicas` to two.
    """
    assert (mesh := records[0].mesh)
    held: dict[ShardKey, dict[int, torch.Tensor | None]] = defaultdict(dict)
    for record in records:
        for key, shard in record.gradients.sketches.items() if record.gradients else ():
            held[key][record.rank] = shard.values if shard else None
    for key, by_rank in held.items():
        for one, other in combinations(by_rank, 2):
            if (axis := mesh.axis_of(one, other)) and (axis.role == "data") == in_replicas:
                yield key[0], axis, (by_rank[one], by_rank[other])


def unequal_copies(records: list[StepRecord], share: float, in_replicas: bool = False) -> dict[tuple[str, Axis], None]:
    """Return the copies whose gradients differ by more than this share of them, each with the axis of that."""
    found: dict[tuple[str, Axis], None] = {}
    for name, axis, pair in pairs_of_copies(records, in_replicas):
        given = [each for each in pair if each is not None and each.any()]
        if all(map(is_finite, given)) and given and not (len(given) == 2 and are_close(given[0], given[1], share)):
            found[name, axis] = None
    return found
