"""Names the cause of a wrong gradient in a model that ranks share: the weight, the axis and the collective.

The backward pass goes wrong just after the last weight of the forward pass whose gradient is wrong.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, takewhile

import torch

from halfcheck.judge.copies import pairs_of_copies, unequal_copies
from halfcheck.judge.gradient.likeness import ROUGHLY, is_ratio_of, multiple
from halfcheck.record.parallel import SEND, Axis, Exchange, Mesh
from halfcheck.record.step import StepRecord
from halfcheck.tensors.values import digest
from halfcheck.words import some

SIGNATURES = ["not_summed", "wrong_reduction", "missing_collective", "wrong_collective", "copies_differ"]
MOST_SUSPECTS = 2
SUM_IT = "All-reduce its gradient over that axis before the step"
# What the backward pass of an exchange has to do if each rank makes its own use of the result.
ADJOINTS = {
    "all-reduce": "all-reduce the gradient",
    "all-gather": "reduce-scatter the gradient: sum it over the ranks, and keep this rank's part",
    "reduce-scatter": "all-gather the gradient, in the order of the ranks",
    "all-to-all": "send each part of the gradient back to where its tensor came from, with the split sizes swapped",
    "broadcast": "reduce the gradient to the source",
    "reduce": "broadcast the gradient",
    "gather": "scatter the gradient",
    "scatter": "gather the gradient",
    SEND: "bring the gradient of just that tensor back to its sender",
}
# The same if all ranks go on to compute one loss from the same result.
FOR_ONE_LOSS = {
    "all-reduce": "hand the gradient on unchanged",
    "all-gather": "keep this rank's part of the gradient, without a sum",
}


@dataclass(frozen=True)
class CauseAcrossRanks:
    signature: str
    weight: str
    message: str


@dataclass(frozen=True)
class CauseFinder:
    """`applied` is the mean over the ranks that hold a weight. `wrong` has the weights that are over their budget."""

    records: list[StepRecord]
    mesh: Mesh
    applied: Mapping[str, torch.Tensor]
    true: Mapping[str, torch.Tensor]
    wrong: list[str]

    def find(self) -> CauseAcrossRanks | None:
        if not any(name in self.mesh.course for name in self.wrong):
            return None
        return (
            self._copies_differ()
            or self._not_reduced_over_replicas()
            or self._not_summed()
            or self._wrong_factor()
            or self._wrong_collective()
        )

    @cached_property
    def _last(self) -> str:
        """A weight that is read twice, as a tied embedding is, counts where it is read first."""
        return [each for each in dict.fromkeys(self.mesh.course) if isinstance(each, str) and each in self.wrong][-1]

    @cached_property
    def _before(self) -> list[str | Exchange]:
        return self.mesh.course[: self.mesh.course.index(self._last)]

    @cached_property
    def _after(self) -> list[str | Exchange]:
        return self.mesh.course[len(self._before) + 1 :]

    @cached_property
    def _copied(self) -> set[tuple[str, Axis]]:
        return {(name, axis) for name, axis, _ in pairs_of_copies(self.records)}

    @property
    def _others(self) -> str:
        others = [name for name in self.wrong if name != self._last]
        return f". Also wrong: {some(others)}" if others else ""

    def _factor(self, name: str) -> float | None:
        return multiple(self.applied[name], self.true[name]) if name in self.applied and name in self.true else None

    def _copies_differ(self) -> CauseAcrossRanks | None:
        """Shards never get the very same gradient. Weights that do are meant as copies."""
        names = [name for name in self.wrong if name in self.applied and name in self.true and self.applied[name].any()]
        by_gradient = defaultdict(list)
        for name in names:
            by_gradient[digest(self.applied[name])].append(name)
        for name, twin in (pair for alike in by_gradient.values() for pair in combinations(alike, 2)):
            ranks = self.mesh.holders[name][0], self.mesh.holders[twin][0]
            axis = self.mesh.axis_of(*ranks) if ranks[0] != ranks[1] else None
            if axis and not torch.equal(self.true[name], self.true[twin]):
                message = (
                    f"it gets the same gradient as {twin}, as a copy along {axis} does, but the two hold other values. "
                    "Seed those ranks alike, or broadcast the weight"
                )
                return CauseAcrossRanks("copies_differ", name, message)
        return None

    def _not_reduced_over_replicas(self) -> CauseAcrossRanks | None:
        for name, axis in unequal_copies(self.records, self.mesh.rounding, in_replicas=True):
            if name == self._last:
                message = f"its copies along {axis} get different gradients, so they drift apart. {SUM_IT}"
                return CauseAcrossRanks("not_summed", name, message + self._others)
        return None

    def _not_summed(self) -> CauseAcrossRanks | None:
        name = self._last
        axis = next((axis for each, axis in unequal_copies(self.records, self.mesh.rounding) if each == name), None)
        if axis is None:
            return None
        if shard := self._shard_entered(axis):
            message = (
                f"its copies along {axis} get different gradients. Its result goes into {shard}, which is sharded, so "
                "each rank hands back only its own share: the backward pass lacks an all-reduce of the gradient of "
                f"that layer's input{self._others}"
            )
            return CauseAcrossRanks("missing_collective", name, message)
        # A sum that is left out after the backward pass spoils nothing that flows back to other weights.
        if all((factor := self._factor(each)) and is_ratio_of(factor, self.mesh.counts) for each in self.wrong):
            message = (
                f"its copies along {axis} each get only their own rank's share of the gradient, so they drift apart. "
                f"{SUM_IT}{self._others}"
            )
            return CauseAcrossRanks("not_summed", name, message)
        return None

    def _shard_entered(self, axis: Axis) -> str | None:
        """Return the next shard, if a result that is whole on each rank goes there without an exchange."""

        def first_of(events: list[str | Exchange]) -> str | Exchange | None:
            on_axis = (each for each in events if isinstance(each, str) or self._axis_of(each) == axis)
            return next((each for each in on_axis if (each, axis) not in self._copied), None)

        following, preceding = first_of(self._after), first_of(self._before[::-1])
        is_entry = axis.role == "tensor" and isinstance(following, str) and not isinstance(preceding, str)
        return str(following) if is_entry else None

    def _wrong_factor(self) -> CauseAcrossRanks | None:
        """Name a factor that is on some weights' gradients alone, and not on all that flows back past them."""
        name, factor = self._last, self._factor(self._last)
        if not (factor and is_ratio_of(factor, self.mesh.counts)) or math.isclose(factor, 1, rel_tol=ROUGHLY):
            return None
        copied_along = [axis for axis in self.mesh.axes if (name, axis) in self._copied]
        # Along a tensor axis, each copy may well have the whole gradient. Along any other, it has a share.
        axis = min(copied_along, key=lambda each: each.role == "tensor", default=None)
        is_edited = any(key[0] == name for each in self.records if each.gradients for key in each.gradients.edited)
        if not ((axis and is_edited) or any(isinstance(each, str) and each not in self.wrong for each in self._before)):
            return None
        head = f"applied {factor:.3g} times its true gradient, unlike the other weights"
        if axis and factor < 1:
            cause = f"its copies along {axis} each have a share of it, which has to be summed and not averaged"
        elif axis:
            cause = (
                f"it is summed over {axis}, where each of its copies has the whole gradient, or the others are averaged"
            )
        else:
            split = next((each for each in self.mesh.axes if each.role in ("expert", "tensor")), self.mesh.axes[0])
            cause = f"it is split along {split}, and collects the gradients of all its ranks. "
            cause += "Divide it by the same number of ranks as the rest"
        return CauseAcrossRanks("wrong_reduction", name, f"{head}: {cause}{self._others}")

    def _wrong_collective(self) -> CauseAcrossRanks | None:
        between = takewhile(lambda each: isinstance(each, Exchange) or each in self.wrong, self._after)
        exchanges = [each for each in between if isinstance(each, Exchange)]
        if not exchanges:  # right weights that run beside the wrong one may come first
            exchanges = [each for each in self._after if isinstance(each, Exchange)][:1]
        suspects: dict[str, list[Exchange]] = {}
        for exchange in exchanges:
            suspects.setdefault(exchange.function or exchange.place, []).append(exchange)
        if not suspects:
            return None
        factor = self._factor(self._last)
        is_multiple = factor and not math.isclose(factor, 1, rel_tol=ROUGHLY)
        head = f"applied {factor:.3g} times its true gradient" if is_multiple else "its gradient is wrong"
        places = ". Or it does so at ".join(map(self._describe, list(suspects.values())[:MOST_SUSPECTS]))
        return CauseAcrossRanks(
            "wrong_collective", self._last, f"{head}. The backward pass goes wrong at {places}{self._others}"
        )

    def _describe(self, exchanges: list[Exchange]) -> str:
        """Describe the exchanges that one function or one line makes, and what their backward pass has to do."""
        first = exchanges[0]
        due = self._due(first) if len({each.place for each in exchanges}) == 1 else "be the derivative of all it does"
        where = f"the {first.kind} over {self._axis_of(first) or 'the ranks'} at {first.place}"
        if not first.function:
            return f"{where}: its backward pass has to {due}"
        made = some(first.backward) or "no collective"
        return f"{where}: {first.function} has to {due}, and makes {made}{self._unless_ranks_differ(first)}"

    def _unless_ranks_differ(self, exchange: Exchange) -> str:
        """Tensor parallelism's backward passes are right only if what is not sharded is equal on all ranks."""
        is_summed_copy = exchange.number == 0 and "all-reduce" in exchange.backward
        is_handed_on = not (exchange.backward or self._has_one_loss) and self._is_for_one_loss(exchange)
        if not (is_summed_copy or is_handed_on):
            return ""
        return (
            ". Or else that is right, and the ranks differ where they should not: give them the same batches, and the "
            "same random numbers for dropout outside the sharded layers"
        )

    @property
    def _has_one_loss(self) -> bool:
        return len(self.mesh.first_losses) == len(self.mesh.replicas)

    def _due(self, exchange: Exchange) -> str:
        if exchange.number == 0:  # the function talks to other ranks only in its backward pass
            return "sum the gradient once if its result is whole on each rank, and gather it if that is split"
        if self._has_one_loss and self._is_for_one_loss(exchange):
            return FOR_ONE_LOSS[exchange.kind]
        return ADJOINTS[exchange.kind]

    def _is_for_one_loss(self, exchange: Exchange) -> bool:
        """Tell whether the ranks of a tensor axis all make the same use of an exchange's result."""
        axis = self._axis_of(exchange)
        later = self._after[self._after.index(exchange) + 1 :]
        following = next((each for each in later if isinstance(each, str) or self._axis_of(each) == axis), None)
        is_same_use = not isinstance(following, str) or (following, axis) in self._copied
        return bool(is_same_use and axis and axis.role == "tensor" and exchange.kind in FOR_ONE_LOSS)

    def _axis_of(self, exchange: Exchange) -> Axis | None:
        return self.mesh.axis_of(exchange.ranks[0], exchange.ranks[-1]) if exchange.ranks else None
