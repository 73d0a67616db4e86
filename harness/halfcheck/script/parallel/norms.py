"""Works out the norm of the whole gradient, and what the usual mistakes of model parallelism would make of it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from halfcheck.record.parallel import Mesh, Miscount
from halfcheck.record.step import ShardKey, StepRecord
from halfcheck.script.parallel.edits import after_edits

Squares = dict[ShardKey, dict[int, float]]  # the squared norm of each shard's gradient on each rank that holds it


def add_norms(mesh: Mesh, records: list[StepRecord]) -> None:
    squares: Squares = defaultdict(dict)
    for record in records:
        for key, shard in after_edits(record).items():
            squares[key][record.rank] = shard.norm**2 if shard else 0.0
    mesh.norm = _norm(squares, lambda ranks: ranks[:1])
    mesh.miscounts = list(_miscounts(mesh, squares))


def _miscounts(mesh: Mesh, squares: Squares) -> Iterator[Miscount]:
    for axis in mesh.axes:
        repeated = _norm(squares, lambda ranks, axis=axis: [each for each in ranks if axis.joins(ranks[0], each)])  # type: ignore[misc]
        yield Miscount(f"counts the copies along {axis} once for each rank. Count each on one rank alone", repeated)
        without = _norm(squares, lambda ranks, axis=axis: [each for each in ranks if _leads(axis.groups, each)][:1])  # type: ignore[misc]
        yield Miscount(f"leaves out the other ranks along {axis}. All-reduce the squared norm over it", without)
    yield Miscount("counts the copies on all ranks. Count each on one rank alone", _norm(squares, lambda ranks: ranks))
    alone = _norm(squares, lambda ranks: [each for each in ranks if each == 0])
    yield Miscount("takes the norm of each rank's own weights alone. All-reduce the squared norm", alone)


def _leads(groups: tuple[tuple[int, ...], ...], rank: int) -> bool:
    return all(rank not in group[1:] for group in groups)


def _norm(squares: Squares, counted: Callable[[list[int]], list[int]]) -> float:
    """`counted` picks, from the ranks that hold a shard, those on which it counts."""
    return math.sqrt(sum(by_rank[rank] for by_rank in squares.values() for rank in counted(list(by_rank))))
