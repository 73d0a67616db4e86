"""Notes which weights the losses have depended on, to find those that an optimizer holds and cannot train."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import nn

from halfcheck.record.loop import WeightUsage
from halfcheck.script.probe.dataflow import Access, Dataflow
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.provenance import Leaf
from halfcheck.script.probe.shards import Weight
from halfcheck.tensors.values import is_empty, local


@dataclass
class UnheldGradient:
    """The gradient of a weight that no optimizer holds."""

    scale: float
    steps_before: int
    """The number of steps before the first pass that is still in the gradient."""
    piles_up: bool = False
    access: Access = field(default_factory=Access)


class UsageTracker:
    """How all the losses so far have depended on each weight: with a gradient, only past a detach, or not at all."""

    def __init__(self, names: WeightNames) -> None:
        self.reached: dict[Weight, torch.Size] = {}
        """Each weight that a loss had a gradient for, with its shape."""
        self.last_pass: str | None = None
        """The line of the last backward pass."""
        self._names = names
        self._unheld: dict[torch.Tensor, UnheldGradient] = {}
        self._detached: dict[Weight, tuple[Leaf, str]] = {}  # as it was first read, with the line of the detach
        self._set_by_hand: set[Weight] = set()
        self._given_gradient: set[Weight] = set()  # by the script, and not by a backward pass

    def add(self, taped: TapedPass, detached: Iterable[tuple[Leaf, str]], all_owned: set[Weight]) -> None:
        """Note a backward pass, with the leaves that its loss read past a detach, and the line of each detach."""
        self.last_pass = taped.source_line
        for leaf in taped.leaves.values():
            for shard in leaf.shards:
                if isinstance(leaf.tensor, nn.Parameter) or shard.weight in all_owned:
                    self.reached[shard.weight] = shard.shape
        for leaf, line in detached:
            for shard in leaf.shards:
                if shard.weight in all_owned:
                    first_read, _ = self._detached.setdefault(shard.weight, (leaf, line))
                    if first_read.contents.checksum != leaf.contents.checksum:
                        self._set_by_hand.add(shard.weight)

    def before_pass(self, taped: TapedPass, all_owned: set[Weight]) -> None:
        """Note what a pass is about to add to the gradients of the weights that no optimizer holds."""
        for weight in taped.reached - all_owned:
            if not isinstance(weight, nn.Parameter):
                continue
            if weight not in self._unheld or weight.grad is None or is_empty(local(weight.grad)):
                self._unheld[weight] = UnheldGradient(taped.loss.scale, taped.steps_before)
            gradient = self._unheld[weight]
            gradient.scale = taped.loss.scale
            gradient.piles_up = gradient.steps_before < taped.steps_before

    def after_pass(self, dataflow: Dataflow) -> None:
        for weight, gradient in self._unheld.items():
            dataflow.watch(weight.grad, gradient.access)

    def scale_in(self, weight: torch.Tensor) -> float:
        """Return the loss scale in the gradient of a weight that no optimizer holds, or 1 if it has been edited."""
        gradient = self._unheld.get(weight)
        return gradient.scale if gradient and not gradient.access.written_at else 1.0

    def is_piling_up(self, weight: torch.Tensor) -> bool:
        """Tell whether the gradient of a weight that no optimizer holds still has that of an earlier step in it."""
        return weight in self._unheld and self._unheld[weight].piles_up

    def describe(
        self, shapes: dict[Weight, torch.Size], not_replayable: set[Weight], all_owned: set[Weight], waiting: list[str]
    ) -> WeightUsage:
        """Describe the usage so far, at a step of the optimizer whose weights have these `shapes`.

        `not_replayable` is that of the step's window. `waiting` has the lines of optimizers that have yet to step.
        """
        names = self._names
        names.learn([*shapes, *self.reached, *self._detached])
        unowned = [weight for weight in self.reached if weight not in all_owned]
        detached = {
            weight: line for weight, (_, line) in self._detached.items() if not self._is_detached_on_purpose(weight)
        }
        return WeightUsage(
            reached={names[weight] for weight in self.reached},
            detached={names[weight]: line for weight, line in detached.items()},
            replaced={names[weight] for weight in self._replaced(shapes, not_replayable, unowned)},
            unheld={names[weight] for weight in unowned},
            waiting=waiting,
            last_pass=self.last_pass,
        )

    def _is_detached_on_purpose(self, weight: Weight) -> bool:
        """Tell whether a weight is detached on purpose: it is a moving average, or its layer is in evaluation mode."""
        owner = self._names.owners.get(weight)
        return weight in self._set_by_hand or (owner is not None and not owner.layer.training)

    def _replaced(
        self, shapes: dict[Weight, torch.Size], not_replayable: set[Weight], unowned: list[Weight]
    ) -> list[Weight]:
        """Return the optimizer's weights in whose place the model uses others, which no optimizer holds."""
        if not unowned:
            return []
        owners = self._names.owners
        used = self.reached.keys() | self._detached.keys()
        self._given_gradient |= not_replayable
        idle = [weight for weight in shapes if weight not in used and weight not in self._given_gradient]
        replaced: list[Weight] = [x for x in idle if x not in owners and isinstance(x, nn.Parameter)]
        # A model that has been copied never runs, and its copy has the same shapes.
        running_models = {owners[weight].model for weight in used if weight in owners}
        in_idle_models = [x for x in idle if x in owners and owners[x].model not in running_models]
        if {shapes[weight] for weight in in_idle_models} <= {self.reached[weight] for weight in unowned}:
            replaced += in_idle_models
        return replaced
