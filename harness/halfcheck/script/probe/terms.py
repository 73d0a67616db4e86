"""Walks back from a loss through all that is linear, and measures the weight of each term at which that ends.

In `scaler.scale((task + 0.1 * penalty) / 4)` there are two terms. The loss scale and 1/4 are factors of both, and 0.1
is a factor of the second.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.script.probe.dataflow import Carried
from halfcheck.script.probe.provenance import Provenance
from halfcheck.tape.schemas import name_of_operator
from halfcheck.tape.tape import Constant, Operator, Tape, Value

RESHAPING = ("_to_copy", "_unsafe_view", "alias", "as_strided", "clone", "squeeze", "unsqueeze", "view", "neg")
SUMMING = ("add", "sub", "rsub")
REDUCING = {"mean": "mean", "sum": "sum", "nansum": "sum"}
ELEMENTWISE = (*RESHAPING, *SUMMING, "abs", "clamp", "maximum", "minimum", "mul", "pow", "sqrt", "where")
LOSS_REDUCTIONS = {1: "mean", 2: "sum"}  # as torch's loss operators number them


@dataclass(frozen=True, eq=False)
class Factor:
    """A multiplication or division by one number that depends on no weight."""

    value: float
    module: str
    """The module that applied the factor, or `SCALER`."""
    divisor: Any = None
    """The number or the tensor that the loss was divided by, if the factor came from a division."""


@dataclass(frozen=True)
class Term:
    """One summand of a loss."""

    operator: Operator | None
    """The operator that made one number of the term."""
    factors: tuple[Factor, ...]
    """The factors on the term, outermost first."""
    reduction: str | None = None
    sizes: tuple[float, ...] = (1.0,)
    """What the weights of the term's targets add up to before any factor, for each way to count those."""
    targets: int | None = None
    """The number of targets of a cross-entropy."""


class LossGraph:
    """The operators behind a loss, by the value that each returned."""

    def __init__(self, tape: Tape, provenance: Provenance) -> None:
        self.root = tape.loss
        self.sums: list[Operator] = []
        """The additions that `terms` has walked through."""
        self._producers = {value: operator for operator in tape.operators for value in operator.outputs if value}
        self._provenance = provenance

    def terms(self) -> Iterator[Term]:
        pending: list[tuple[Value, tuple[Factor, ...]]] = [(self.root, ())]
        while pending:
            value, factors = pending.pop()
            operator = self._producers.get(value)
            name = name_of_operator(operator.function) if operator else ""
            if not (operator and operator.inputs):
                if not operator:  # a leaf; the other kind is a constant that a sum has started from
                    yield Term(None, factors)
            elif factor := self._factor(operator):
                pending.append((operator.inputs[0], (*factors, factor)))
            elif name in SUMMING:
                self.sums.append(operator)
                pending += ((summand, (*factors, *_alpha(operator, summand))) for summand in operator.inputs)
            elif name in RESHAPING or (name in REDUCING and _size(operator.inputs[0]) == 1):
                pending.append((operator.inputs[0], factors))
            elif name in REDUCING and (stacked := self._stacked_scalars(operator.inputs[0])):
                share = (Factor(1 / len(stacked), ""),) if name == "mean" else ()
                pending += ((summand, (*factors, *share)) for summand in stacked)
            else:
                yield self._measure(operator, factors)

    def carried(self) -> list[dict[Operator, Carried]]:
        """If each term is a multiple of a cached gradient or of a scale, return the operators that bring those in."""
        origins = self._provenance.origins
        paths = [
            {call: each.carried for call in path for each in origins.get(call, {}).values() if each.carried}
            for path in self._linear_paths()
        ]
        scales = {math.prod(each.scale for each in path.values()) for path in paths}
        return paths if all(paths) and len(scales) == 1 else []

    def crossed_rows(self, term: Term) -> int | None:
        """Return N if a term's elements arise where N predictions meet N constants, and broadcast to (N, N)."""
        pending = [term.operator] if term.operator else []
        seen = set(pending)
        is_loss_operator = any(
            name_of_operator(each.function).endswith("loss") and len(each.inputs) == 1 for each in seen
        )
        while pending:
            operator = pending.pop()
            name = name_of_operator(operator.function)
            shapes = {each.shape for each in operator.args[:2] if isinstance(each, Value | torch.Tensor)}
            rows = _size(operator.inputs[0]) if operator.inputs else 0
            is_crossed = len(operator.inputs) == 1 and rows > 1
            if is_crossed and name in ("sub", "rsub", "mul") and shapes == {(rows, 1), (rows,)}:
                return rows
            if is_crossed and name == "expand" and is_loss_operator:  # torch's own losses broadcast like this
                return rows
            for value in operator.inputs if name in ELEMENTWISE or operator is term.operator else ():
                inner = self._producers.get(value)
                if inner and inner not in seen and len(value.shape) == 2 and value.shape[0] == value.shape[1]:
                    seen.add(inner)
                    pending.append(inner)
        return None

    def products(self) -> list[Operator]:
        """Return the multiplications by constants that lie between the model and the loss."""
        return [operator for path in self._linear_paths() for operator in path]

    def _linear_paths(self) -> Iterator[list[Operator]]:
        """Yield, for each way back from the loss that is linear, the multiplications by constants that lie on it."""
        pending: list[tuple[Value, list[Operator]]] = [(self.root, [])]
        while pending:
            value, found = pending.pop()
            operator = self._producers.get(value)
            name = name_of_operator(operator.function) if operator else ""
            if operator and name in ("mul", "dot") and len(operator.inputs) == 1:
                found = [*found, operator]
            elif not (operator and (name in (*RESHAPING, *SUMMING, *REDUCING) or self._factor(operator))):
                yield found
                continue
            if name in SUMMING and _size(value) > 1:  # the model's residual stream has too many ways to walk
                yield found
            else:
                pending += ((summand, found) for summand in operator.inputs)

    def _measure(self, operator: Operator, factors: tuple[Factor, ...]) -> Term:
        """Return the term that an operator reduces to one number, with the factors and masks just inside it."""
        name = name_of_operator(operator.function)
        reduction = REDUCING.get(name) or LOSS_REDUCTIONS.get(arguments_of(operator).get("reduction", 0))
        term = Term(operator, factors, reduction, targets=_number_of_targets(operator))
        if reduction is None:
            return term
        counted: list[float] = []  # by masks and ignored targets
        weights = torch.ones(())
        inner = self._producers.get(operator.inputs[0]) if name in REDUCING else operator
        while inner and inner.inputs:
            if factor := self._factor(inner):
                term = replace(term, factors=(*term.factors, factor))
            elif reduction == "sum" and (mask := _mask(inner)) is not None:
                weights = weights * mask if weights.shape in ((), mask.shape) else mask
                for each in (mask, weights):  # a mask may be broadcast
                    counted += [float(each.sum()), float(each.mean()) * _size(inner.outputs[0])]
            elif name_of_operator(inner.function) not in RESHAPING:
                counted += _target_weights(inner)
                break
            inner = self._producers.get(inner.inputs[0])
        if reduction == "mean":
            return term
        # Padded elements are no targets, and their number could equal the count of a whole step by chance.
        shape = operator.inputs[0].shape
        by_shape = [float(math.prod(shape[:dims])) for dims in range(len(shape), 0, -1)]
        rows = by_shape[-1:] if len(shape) > 1 and term.targets is None else []
        return replace(term, sizes=tuple(counted + rows if counted else by_shape))

    def _stacked_scalars(self, value: Value) -> list[Value]:
        operator = self._producers.get(value)
        is_stack = operator is not None and name_of_operator(operator.function) in ("stack", "cat")
        if operator and is_stack and len(operator.inputs) == _size(value):
            return operator.inputs
        return []

    def _factor(self, operator: Operator) -> Factor | None:
        """Return the factor that an operator applies, or None if it does anything else."""
        name, operand = name_of_operator(operator.function), _other_operand(operator)
        if operand is None or isinstance(operand, Constant) or (torch.is_tensor(operand) and operand.numel() != 1):
            return None
        if isinstance(operand, complex) or not (number := float(operand)):
            return None
        module = self._provenance.factor_modules.get(operator, "")
        return Factor(number, module) if name == "mul" else Factor(1 / number, module, divisor=operand)


def arguments_of(operator: Operator) -> dict[str, Any]:
    """Return the arguments of a call by name, with the defaults of those that were left out."""
    is_torchs = bool(name_of_operator(operator.function))
    declared = torch_internals.operator_schema(operator.function).arguments if is_torchs else []
    defaults = {argument.name: argument.default_value for argument in declared}
    positional = dict(zip(defaults, operator.args, strict=False))
    return defaults | positional | operator.kwargs


def _other_operand(operator: Operator) -> Any:
    """Return the constant by which an operator multiplies or divides a taped value, if it does that."""
    name = name_of_operator(operator.function)
    if name not in ("mul", "div") or len(operator.inputs) != 1:
        return None
    first, second = operator.args[:2]
    if isinstance(first, Value):
        return second
    return first if name == "mul" else None


def _mask(operator: Operator) -> torch.Tensor | None:
    """Return the weight that an operator gives to each element of a taped value, if that is all it does."""
    name = name_of_operator(operator.function)
    if name == "masked_fill" and torch.is_tensor(operator.args[1]):
        return (~operator.args[1]).float().cpu()
    if name == "where" and torch.is_tensor(operator.args[0]):
        kept = operator.args[0] if isinstance(operator.args[1], Value) else ~operator.args[0]
        return kept.float().cpu()
    operand = _other_operand(operator)
    operand = operand.load() if isinstance(operand, Constant) else operand
    if not torch.is_tensor(operand) or operand.layout != torch.strided or operand.is_complex():
        return None
    weights = operand.float().cpu()
    return weights if name == "mul" else 1 / weights


def _alpha(operator: Operator, summand: Value) -> tuple[Factor, ...]:
    alpha = operator.kwargs.get("alpha", 1)
    return (Factor(float(alpha), ""),) if alpha != 1 and summand is operator.args[1] else ()


def _number_of_targets(operator: Operator) -> int | None:
    if not name_of_operator(operator.function).startswith("nll_loss"):
        return None
    arguments = arguments_of(operator)
    return int((arguments["target"] != arguments["ignore_index"]).sum())


def _target_weights(operator: Operator) -> list[float]:
    count = _number_of_targets(operator)
    return [] if count is None else [float(count)]


def _size(value: Value | None) -> int:
    return math.prod(value.shape) if value else 0
