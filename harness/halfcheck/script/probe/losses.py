"""Takes a loss apart into terms and factors, and tells a framework's factors from the script's own."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from halfcheck.record.step import Loss
from halfcheck.script.probe.recorder import SCALER
from halfcheck.tape.tape import Constant, Operator, Value

UNCHANGED = ("_to_copy", "alias", "clone", "squeeze", "unsqueeze", "view", "neg")
REDUCTIONS = {1: "mean", 2: "sum"}  # as torch's loss operators number them


@dataclass(frozen=True, eq=False)
class Factor:
    value: float
    origin: str
    divisor: Any
    """The number or the tensor that the loss was divided by, if it was."""


@dataclass(frozen=True)
class Term:
    operator: Operator | None
    factors: tuple[Factor, ...]
    """They are in the order from the whole loss inwards."""


def take_apart(
    operators: list[Operator],
    root: Value,
    value: float,
    origins: dict[Operator, str],
    is_plumbing: Callable[[str], bool],
    engine_scale: float | None,
    count: float | None,
) -> Loss:
    terms = list(_terms(operators, root, origins))
    every = list(dict.fromkeys(factor for term in terms for factor in term.factors))
    trunk = [factor for factor in terms[0].factors if all(factor in term.factors for term in terms)]

    def is_scale(factor: Factor) -> bool:
        return factor.origin == SCALER or (is_plumbing(factor.origin) and factor.value == engine_scale)

    scales = {math.prod(factor.value for factor in term.factors if is_scale(factor)) for term in terms}
    theirs = [factor for factor in trunk if is_plumbing(factor.origin) and not is_scale(factor)]
    own = [factor for factor in every if factor not in theirs and not is_scale(factor)]
    whole = max(scales) * math.prod(factor.value for factor in theirs)
    # Dividing a sum by a tensor is how a masked mean is written.
    means = {id(term): _count_of(term, own) for term in terms}
    weights = [each for each in own if each in trunk and each not in means.values()]
    return Loss(
        value=value / whole if whole else math.nan,
        factor=whole,
        scale=max(scales),
        partly_scaled=len(scales) > 1,
        own_weight=math.prod(each.value for each in weights),
        own_divisors=[each.divisor for each in weights if isinstance(each.divisor, int | float)],
        own_factors=[factor.value for factor in own],
        reductions=["mean" if means[id(term)] else _reduction(term.operator) for term in terms],
        targets=_targets(terms[0].operator) if len(terms) == 1 else None,
        counted=count is not None and _divides_by(count, own, operators),
        partly_counted=len({_divides_by(count, [*term.factors], []) for term in terms} if count else ()) > 1,
    )


def _terms(operators: list[Operator], root: Value, origins: dict[Operator, str]) -> Iterator[Term]:
    makers = {value: operator for operator in operators for value in operator.outputs if value}
    waiting: list[tuple[Value, tuple[Factor, ...]]] = [(root, ())]
    while waiting:
        value, factors = waiting.pop()
        operator = makers.get(value)
        if operator and (factor := _factor(operator, origins)):
            waiting.append((operator.inputs[0], (*factors, factor)))
        elif operator and operator.inputs and _hands_on(operator, makers, origins):
            waiting += ((each, factors) for each in dict.fromkeys(operator.inputs))
        else:
            yield Term(operator, factors)


def _hands_on(operator: Operator, makers: dict[Value, Operator], origins: dict[Operator, str]) -> bool:
    """Tell whether the terms of this operator's result are those of its inputs."""
    if _name(operator) in ("mean", "sum"):
        inner = makers.get(operator.inputs[0])
        return inner is not None and (origins.get(inner) == SCALER or _reduction(inner) is not None)
    return _name(operator) in (*UNCHANGED, "add", "sub")


def _factor(operator: Operator, origins: dict[Operator, str]) -> Factor | None:
    name = _name(operator)
    if name not in ("mul", "div") or len(operator.inputs) != 1:
        return None
    first, second = operator.args
    other = second if isinstance(first, Value) else first if name == "mul" else None
    if other is None or isinstance(other, Constant) or (torch.is_tensor(other) and other.numel() != 1):
        return None
    if not (number := float(other)):
        return None
    origin = origins.get(operator, "")
    return Factor(number, origin, None) if name == "mul" else Factor(1 / number, origin, other)


def _count_of(term: Term, own: list[Factor]) -> Factor | None:
    last = term.factors[-1] if term.factors else None
    return last if last in own and _reduction(term.operator) == "sum" and last.divisor is not None else None


def _divides_by(count: float, own: list[Factor], operators: list[Operator]) -> bool:
    inside = (each.args[1] for each in operators if _name(each) == "div")
    tensors = (float(x) for x in inside if torch.is_tensor(x) and x.numel() == 1)
    return count in tensors or any(math.isclose(factor.value * count, 1, rel_tol=1e-6) for factor in own)


def _reduction(operator: Operator | None) -> str | None:
    if operator is None or _name(operator) in ("mean", "sum"):
        return _name(operator) if operator else None
    return REDUCTIONS.get(_arguments(operator).get("reduction", 0))


def _targets(operator: Operator | None) -> int | None:
    if operator is None or not _name(operator).startswith("nll_loss"):
        return None
    given = _arguments(operator)
    return int((given["target"] != given["ignore_index"]).sum())


def _arguments(operator: Operator) -> dict[str, Any]:
    arguments = operator.function._schema.arguments if _name(operator) else ()
    given = dict(zip((each.name for each in arguments), operator.args, strict=False))
    return {each.name: each.default_value for each in arguments} | given | operator.kwargs


def _name(operator: Operator) -> str:
    packet = getattr(operator.function, "overloadpacket", None)
    return packet.__name__.removesuffix("_") if packet else ""
