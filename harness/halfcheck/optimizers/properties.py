"""Tests what any optimizer has to do, whatever its rule, by experiments on clones of the live one.

A clone shares the faults of its class, so agreeing with it proves little. It does prove that the clone is faithful, and
so that the experiments speak for the live optimizer.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.optim import Optimizer

from halfcheck.optimizers.clone import ByTensor, Clone
from halfcheck.tensors.values import local, same

STEPS = 8  # RAdam may wait for six
MOST_STEPS = 256  # an optimizer may accumulate, or take turns among its weights


@dataclass(frozen=True)
class Experiments:
    """The experiments on some tensors of an optimizer that is about to step on these gradients."""

    live: Optimizer
    step: Callable[..., Any]
    gradients: ByTensor

    def clone(self, dtype: torch.dtype | None = None) -> Clone:
        return Clone(self.live, self.step, list(self.gradients), dtype)

    def responses(self) -> dict[torch.Tensor, float]:
        """Return how far each tensor goes along its gradient, against where it goes on the opposite gradient.

        Weight decay, old momentum and noise are the same both ways, and cancel. A descent gives a negative number.
        """
        gaps = self._gaps(None, STEPS)
        if still := self._only(x for x, gap in gaps.items() if not gap.any()):
            gaps |= still._gaps(None, MOST_STEPS)
        # A response counts too if it shows only in float64, but not if the weight's own dtype could have shown it.
        if still := self._only(x for x, gap in gaps.items() if not gap.any()):
            gaps |= {x: gap for x, gap in still._gaps(torch.float64, MOST_STEPS).items() if _is_swallowed(x, gap)}
        return {x: float((gap.conj() * self.gradients[x]).real.double().sum()) for x, gap in gaps.items()}

    def has_decay(self) -> bool:
        """Tell whether weight decay has an effect on any tensor."""
        return (
            self._depends_on("weight_decay", 0, None, STEPS)
            or self._depends_on("weight_decay", 0, torch.float64, MOST_STEPS)
            or self._moves_without_gradient()
        )

    def heeds_rate(self) -> bool:
        """Tell whether the groups' learning rates have an effect on any tensor."""
        return self._depends_on("lr", 2, None, STEPS) or self._depends_on("lr", 2, torch.float64, MOST_STEPS)

    def makes_up_for_rounding(self) -> bool:
        """Tell whether a step draws random numbers, or keeps what it cannot add to a weight, as Kahan's summation does.

        State that keeps a part of the update depends on the learning rate, and moments do not.
        """
        whole = self.clone().step(self.gradients)
        half = self.clone().set("lr", lambda lr, _: lr / 2).step(self.gradients)
        pairs = (pair for x in self.gradients for pair in zip(whole.state_of(x), half.state_of(x), strict=True))
        return whole.has_drawn or not all(same(one, other) for one, other in pairs)

    def _only(self, tensors: Iterable[torch.Tensor]) -> "Experiments | None":
        gradients = {x: self.gradients[x] for x in tensors}
        return replace(self, gradients=gradients) if gradients else None

    def _gaps(self, dtype: torch.dtype | None, steps: int) -> dict[torch.Tensor, torch.Tensor]:
        along = self.clone(dtype).step(self.gradients, steps).weights
        against = self.clone(dtype).step({x: -gradient for x, gradient in self.gradients.items()}, steps).weights
        return {x: along[x].detach() - against[x].detach() for x in self.gradients}

    def _depends_on(self, setting: str, factor: float, dtype: torch.dtype | None, steps: int) -> bool:
        as_set = self.clone(dtype).step(self.gradients, steps).weights
        changed = self.clone(dtype).set(setting, lambda value, _: value * factor).step(self.gradients, steps).weights
        return not all(same(as_set[x].detach(), changed[x].detach()) for x in self.gradients)

    def _moves_without_gradient(self) -> bool:
        """An optimizer may read its decay from elsewhere than the group. It then still shrinks an idle weight."""
        clone = self.clone(torch.float64)
        for weight in clone.weights.values():
            clone.optimizer.state.pop(weight, None)
        before = {x: weight.detach().clone() for x, weight in clone.weights.items()}
        clone.step({x: torch.zeros_like(gradient) for x, gradient in self.gradients.items()}, MOST_STEPS)
        return not all(same(before[x], weight.detach()) for x, weight in clone.weights.items())


def _is_swallowed(tensor: torch.Tensor, gap: torch.Tensor) -> bool:
    """Tell whether half of the average step that opened this gap would leave a tensor as it is."""
    weight = local(tensor).detach()
    return same((weight + gap / (4 * MOST_STEPS)).to(weight.dtype), weight)
