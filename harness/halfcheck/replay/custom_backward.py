"""Holds each custom backward pass on a tape against the derivative of its own forward pass.

A replay calls a custom function again, so the true gradient takes its backward pass on trust. This closes that gap.
The trials run at slightly shaken weights, where no input sits exactly on a kink, as it may at the start of training.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch

from halfcheck.replay.calls import AloneInFp32, KernelCall, Tensors, capture
from halfcheck.replay.differences import Agreement, Projection, add_direction
from halfcheck.replay.weights import ReplayWeights
from halfcheck.spec.objective import SAME_FACTOR
from halfcheck.tape.functions import CustomFunction
from halfcheck.tape.tape import Operator, Tape

# A few directions clear a right kernel. Only a mismatch needs more, to be told from the differences' own error.
FEWEST_DIRECTIONS = 3
MOST_DIRECTIONS = 8
SMALL = 2.0**-24  # a factor that takes a gradient below any limit which clamps it

TrialOutcome = Literal[
    "right",
    "unknown",  # the forward pass could not be differentiated numerically
    # Ways to shape a gradient on purpose
    "identity",  # the forward pass changes nothing, as in gradient reversal
    "jumps",  # the forward pass has no useful derivative, as in a quantiser
    "straight_through",  # the backward pass hands its gradient on unchanged
    "limits",  # the backward pass is right for small gradients
    # Mismatches
    "differs",
    "differs_for_others",  # it is right for the incoming gradient that it gets, and not for a random one
    "assumes_ones",  # it is right for an incoming gradient of ones, and not for the one that it gets
]


@dataclass(frozen=True)
class TrialResult:
    outcome: TrialOutcome
    position: int = 0
    error: float = 0.0


def try_backward_passes(
    tape: Tape, weights: ReplayWeights, operators: Collection[Operator]
) -> Iterator[tuple[Operator, TrialResult]]:
    """Yield a result for each of these operators that passes on a gradient. Their errors are raised."""
    tape = replace(tape, hooks={})
    with AloneInFp32(), torch.no_grad():
        calls = capture(tape, weights.shaken(0), operators, backward=True)
        trials = {operator: _Trial(call) for operator, call in calls.items() if call.inputs and call.incoming}
        results = {}
        for count in range(1, MOST_DIRECTIONS + 1):
            if not trials:
                break
            for operator, other in capture(tape, weights.shaken(count), trials, backward=False).items():
                trials[operator].add_direction(other)
                results[operator] = result = trials[operator].result()
                if count >= FEWEST_DIRECTIONS and result.outcome in ("right", "identity", "jumps"):
                    del trials[operator]
    yield from results.items()


class _Trial:
    """Tries one call with the incoming gradient that it got, and with others that show what its author meant."""

    def __init__(self, call: KernelCall) -> None:
        self._call = call
        call.find_shadows()
        self._has_jumped = False
        generator = torch.Generator().manual_seed(0)

        def random_like(x: torch.Tensor) -> torch.Tensor:
            size = float(x.abs().square().mean().sqrt()) or 1.0
            return size * torch.randn(x.shape, dtype=x.dtype, generator=generator, device="cpu").to(x.device)

        self._real = Projection.of(call, call.incoming)
        self._random = Projection.of(call, _each(random_like, call.incoming))
        self._small = Projection.of(call, _each(lambda x: SMALL * x, self._random.incoming))
        self._ones = Projection.of(call, _each(torch.ones_like, call.incoming))

    def add_direction(self, other: KernelCall) -> None:
        self._has_jumped |= add_direction(self._call, other, [self._real, self._random, self._small, self._ones])

    def result(self) -> TrialResult:
        real, random = self._real.compare(), self._random.compare()
        if _agrees(random) and not _differing(real):
            return TrialResult("right")
        if not self._is_repeatable():
            return TrialResult("unknown")
        if self._is_identity():
            return TrialResult("identity")
        if self._has_jumped or any(each.result == "flat" for each in random.values()):
            return TrialResult("jumps")
        if self._hands_gradient_on():
            return TrialResult("straight_through")
        if _agrees(self._small.compare()):
            return TrialResult("limits")
        if any(each.result == "unknown" for each in random.values()):
            return TrialResult("unknown")
        errors = _differing(real) or _differing(random)
        if not errors:
            return TrialResult("unknown")
        position = max(errors, key=errors.__getitem__)
        if not _differing(real):
            return TrialResult("differs_for_others", position, errors[position])
        # Being right for ones shows that the derivative was meant. A backward pass that is not affine, such as one that
        # quantises its gradient, may be right for ones by chance.
        was_meant = self._ones.compare()[position].result == "same" and self._is_affine(position)
        return TrialResult("assumes_ones" if was_meant else "differs", position, errors[position])

    def _is_repeatable(self) -> bool:
        first, again = (self._call.forward(self._call.inputs) for _ in range(2))
        return all(_is_close(first[position], again[position]) for position in first)

    def _is_identity(self) -> bool:
        inputs = self._call.inputs.values()
        results = self._call.forward(self._call.inputs).values()
        return all(any(_is_close(result, x) for x in inputs) for result in results)

    def _hands_gradient_on(self) -> bool:
        """A function that draws is no estimator of this kind: dropout has to mask its gradient."""
        function = self._call.operator.function
        if isinstance(function, CustomFunction) and function.random_state:
            return False
        incoming = self._random.incoming.values()
        outgoing = [self._random.outgoing[position] for position in _differing(self._random.compare())]
        outgoing = outgoing or list(self._random.outgoing.values())
        return all(any(_is_close(each, x) for x in incoming) for each in outgoing)

    def _is_affine(self, position: int) -> bool:
        between = {at: (x + self._random.incoming[at]) / 2 for at, x in self._real.incoming.items()}
        expected = (self._real.outgoing[position] + self._random.outgoing[position]) / 2
        return _is_close(self._call.backward(between)[position], expected)


def _each(function: Callable[[torch.Tensor], torch.Tensor], tensors: Tensors) -> Tensors:
    return {position: function(x) for position, x in tensors.items()}


def _agrees(comparisons: dict[int, Agreement]) -> bool:
    return all(each.result in ("same", "both_zero") for each in comparisons.values())


def _differing(comparisons: dict[int, Agreement]) -> dict[int, float]:
    return {position: each.error for position, each in comparisons.items() if each.result == "differs"}


def _is_close(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and bool((one - other).norm() <= SAME_FACTOR**2 * other.norm())
