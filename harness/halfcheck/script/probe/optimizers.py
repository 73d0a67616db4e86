"""What is known about each of a script's optimizers, and how their weights stand to the losses."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from halfcheck.record.step import Provocation, WeightUsage
from halfcheck.script.framework import LossScaler
from halfcheck.script.probe.names import Names
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.recorder import Leaf
from halfcheck.tensors.values import same


@dataclass(eq=False)
class Tracked:
    created_at: str
    first_rates: list[float | None]
    last_rates: list[float | None] = field(default_factory=list)
    number: int | None = None
    last_step: int = -1
    """The number of steps, of any optimizer, before this one's last."""
    passes: list[TapedPass] = field(default_factory=list)
    """The passes since its last step, if it is behind an engine."""
    sites: set[int] = field(default_factory=set)
    """Where the passes of its last step were made."""
    scaler: LossScaler | None = None
    provoke: Provocation | None = None
    has_injected_inf: bool = False

    def peak_lr(self, index: int, group: dict[str, Any]) -> float | None:
        """Return the highest learning rate that a group is known to reach."""
        rates = [rate(group, key) for key in ("lr", "initial_lr", "max_lr")]
        # A warm-up by hand rises to the rate that the optimizer was made with.
        if not any((last or 0) >= (rates[0] or 0) > 0 for last in self.last_rates[index : index + 1]):
            rates.append(self.first_lr(index))
        return max((each for each in rates if each is not None), default=None)

    def first_lr(self, index: int) -> float | None:
        return self.first_rates[index] if index < len(self.first_rates) else None


def rate(group: dict[str, Any], key: str = "lr") -> float | None:
    return None if group.get(key) is None else float(group[key])


def unwrapped(optimizer: Any) -> Optimizer:
    """Return the optimizer behind the proxies that frameworks hand out."""
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    return unwrapped(inner) if isinstance(inner, Optimizer) and inner is not optimizer else optimizer


class Usage:
    """Which weights the losses have depended on."""

    def __init__(self) -> None:
        self.reached: dict[Hashable, Any] = {}
        """The shape of each weight that a loss had a gradient for."""
        self.last_pass: str | None = None
        self._detached: dict[Hashable, tuple[Leaf, str]] = {}
        self._set_by_hand: set[Hashable] = set()

    def add(self, taped: TapedPass, detached: Iterable[tuple[Leaf, str]], held: set[Hashable]) -> None:
        self.last_pass = taped.place
        for leaf in taped.leaves.values():
            is_weight = isinstance(leaf.tensor, nn.Parameter)
            self.reached |= {piece.weight: piece.shape for piece in leaf.pieces if is_weight or piece.weight in held}
        for leaf, place in detached:
            for weight in (piece.weight for piece in leaf.pieces if piece.weight in held):
                if not same(self._detached.setdefault(weight, (leaf, place))[0].value, leaf.value):
                    self._set_by_hand.add(weight)  # as a moving average is

    def record(
        self, own: dict[Hashable, Any], unseen: set[Hashable], held: set[Hashable], waiting: list[str], names: Names
    ) -> WeightUsage:
        """Describe the usage so far.

        `own` has the shapes of the stepping optimizer's weights, of which those in `unseen` got a gradient by hand.
        """
        names.learn([*own, *self.reached, *self._detached])
        homes, unheld = names.homes, [weight for weight in self.reached if weight not in held]
        # A layer in evaluation mode is frozen on purpose.
        frozen = self._set_by_hand | {x for x in self._detached if x in homes and not homes[x].layer.training}
        running = {homes[weight].root for weight in (*self.reached, *self._detached) if weight in homes}
        idle = [x for x in own if x not in self.reached and x not in self._detached and x not in unseen and unheld]
        orphans = [weight for weight in idle if weight not in homes and isinstance(weight, nn.Parameter)]
        # What is left of a model that has been copied: it never runs, and its copy has the same shapes.
        apart = [weight for weight in idle if weight in homes and homes[weight].root not in running]
        copied = {own[weight] for weight in apart} <= {self.reached[weight] for weight in unheld}
        return WeightUsage(
            reached={names[weight] for weight in self.reached},
            detached={names[weight]: place for weight, (_, place) in self._detached.items() if weight not in frozen},
            replaced={names[weight] for weight in orphans + apart * copied},
            unheld={names[weight] for weight in unheld},
            waiting=waiting,
            last_pass=self.last_pass,
        )
