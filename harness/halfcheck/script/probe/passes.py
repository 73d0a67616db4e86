"""One backward pass of a script, with the tape of the forward pass behind it."""

from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch

from halfcheck.record.step import BackwardPass, Loss
from halfcheck.replay import noise, operators, ranges
from halfcheck.replay.interface import Peaks
from halfcheck.replay.replay import Replay
from halfcheck.replay.weights import ReplayWeights, Sink
from halfcheck.script.framework import Piece
from halfcheck.script.probe.autograd import Hook
from halfcheck.script.probe.recorder import Leaf
from halfcheck.spec.objective import Promise
from halfcheck.spec.precision import HALF
from halfcheck.tape.functions import CustomFunction
from halfcheck.tape.recorder import aten
from halfcheck.tape.tape import Operator, Tape, Value, flat, needed

Keys = Collection[Hashable]  # weights, each as `Piece.weight` gives it


def with_gradient(tape: Tape, loss: Value) -> set[Value]:
    """Return the values through which this one has a gradient."""
    passing = [each for each in tape.operators if each.differentiable and each.function is not aten.detach.default]
    return {loss, *flat(operator.inputs for operator in needed(passing, [loss]))}


@dataclass(eq=False)
class TapedPass:
    tape: Tape
    leaves: dict[Value, Leaf]
    """The leaves for which the backward pass is to compute a gradient."""
    others: dict[Value, Leaf]
    root: float
    """The value of the tensor that the pass started from."""
    loss: Loss
    promise: Promise | None
    place: str
    site: int
    reentrant: bool
    steps_before: int
    used_in: int | None = None
    """The number of steps, of any optimizer, before the first that used this pass."""
    has_injected_inf: Hashable | None = None
    _losses: dict[bool, list[float]] = field(default_factory=lambda: {False: [], True: []})

    @cached_property
    def reached(self) -> set[Hashable]:
        return {piece.weight for leaf in self.leaves.values() for piece in leaf.pieces}

    @cached_property
    def dtypes(self) -> set[torch.dtype]:
        inside = (getattr(operator.function, "half", None) for operator in self.tape.operators)
        return {value.dtype for value in self.tape.uses} | set(filter(None, inside))

    @property
    def is_kinked(self) -> bool:
        return any(operators.is_kinked(operator.function, True) for operator in self.tape.operators)

    def kernels(self) -> set[str]:
        """Return the names of the functions on the tape that are not torch's own."""
        functions = {operator.function for operator in self.tape.operators}
        custom = {each.kind for each in functions if isinstance(each, CustomFunction)}
        foreign = (each for each in functions if getattr(each, "namespace", "aten") not in ("aten", "prims"))
        return {kind.__name__ for kind in custom if not kind.__module__.startswith("torch.")} | set(map(str, foreign))

    def detached(self, origins: dict[Operator, str], flowing: set[Value]) -> Iterator[tuple[Leaf, str]]:
        """Yield each leaf that the loss depends on only through a detach, with the place of one."""
        rest = {value: leaf for value, leaf in self.others.items() if value not in flowing}
        for operator in reversed(self.tape.operators) if rest else ():
            if operator.function is aten.detach.default and operator in origins:
                behind = flat(each.inputs for each in needed(self.tape.operators, operator.outputs))  # type: ignore[arg-type]
                yield from ((rest.pop(value), origins[operator]) for value in behind if value in rest)

    def record(self, keys: Keys) -> BackwardPass:
        return BackwardPass(self.place, self.loss, self.promise, self.has_injected_inf in keys, self.reentrant)

    def replay(
        self, keys: Keys, factor: float, errors: noise.Noise | None, add: Callable[[Piece, torch.Tensor], None]
    ) -> None:
        """Hand `add` each of these weights' gradients of the loss times `factor`."""
        half, leaves = self.dtypes & set(HALF), {self.tape.weights[x]: leaf for x, leaf in self.leaves.items()}

        def sink(name: str, gradient: torch.Tensor) -> None:
            for piece in (each for each in leaves[name].pieces if each.weight in keys):
                add(piece, piece.of(gradient))

        rounding = noise.Rounding(errors, next(iter(half), torch.float32)) if errors else None
        replay = Replay(self._with_hooks, self._weights(keys, sink), rounding)
        self._losses[errors is not None].append(replay.loss.item())
        replay.backward(factor / self.loss.factor)

    def peaks(self) -> Peaks:
        return ranges.peaks([self._with_hooks], partial(self._weights, self.reached), 1 / self.loss.factor)

    @property
    def replayed_loss(self) -> float:
        return self._losses[False][0] / self.loss.factor

    @property
    def is_faithful(self) -> bool:
        """The replays so far gave the loss that the script had. If not, something happened that the tape lacks."""
        true = next(iter(self._losses[False]), self.root)
        unit = max(map(noise.unit, self.dtypes & set(HALF) | {torch.float32}))
        spread = max((abs(sample - true) for sample in self._losses[True]), default=0.0)
        return not abs(self.root - true) > noise.MARGIN * spread + noise.SCALAR_ROUNDINGS * unit * abs(true)

    @cached_property
    def _with_hooks(self) -> Tape:
        hooks = self.tape.hooks.items()
        changing = {value: [x.function for x in each if isinstance(x, Hook) and x.changes] for value, each in hooks}
        return replace(self.tape, hooks=changing)

    def _weights(self, keys: Keys, sink: Sink) -> ReplayWeights:
        names = self.tape.weights
        wanted = {names[value] for value, leaf in self.leaves.items() if any(x.weight in keys for x in leaf.pieces)}
        return ReplayWeights(
            {names[value]: leaf.value for value, leaf in (self.leaves | self.others).items()}, wanted, sink
        )
