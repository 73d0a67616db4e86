"""Takes a loss apart into terms and factors, and tells a framework's factors from the script's own.

In `scaler.scale((task + 0.1 * penalty) / 4)` there are two terms. The loss scale and 1/4 are factors of both, and 0.1
is a factor of the second. Who called each multiplication decides whose factor it is.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.record.passes import Loss
from halfcheck.script.probe.provenance import SCALER
from halfcheck.tape.tape import Constant, Operator, Tape, Value

# The terms of these operators' results are those of their inputs.
TRANSPARENT = ("_to_copy", "alias", "clone", "squeeze", "unsqueeze", "view", "neg", "add", "sub")
REDUCTIONS = {1: "mean", 2: "sum"}  # as torch's loss operators number them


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
    """The operator that computed the term before any factor was applied."""
    factors: tuple[Factor, ...]
    """The factors on the term, outermost first."""


def take_apart(
    tape: Tape,
    root: Value,
    *,
    value: float,
    factor_modules: dict[Operator, str],
    is_framework_module: Callable[[str], bool],
    engine_scale: float | None = None,
    target_count: float | None = None,
) -> Loss:
    """Describe the loss `root`, whose number is `value`.

    `engine_scale` is the loss scale of the engine, if there is one. `target_count` is the number of targets that a
    framework has handed to the loss function to divide by.
    """

    def is_scale(factor: Factor) -> bool:
        return factor.module == SCALER or (is_framework_module(factor.module) and factor.value == engine_scale)

    terms = list(_terms(tape.operators, root, factor_modules))
    all_factors = list(dict.fromkeys(factor for term in terms for factor in term.factors))
    common = [factor for factor in terms[0].factors if all(factor in term.factors for term in terms)]
    framework_factors = [factor for factor in common if is_framework_module(factor.module) and not is_scale(factor)]
    script_factors = [factor for factor in all_factors if factor not in framework_factors and not is_scale(factor)]
    scales = {_product(filter(is_scale, term.factors)) for term in terms}
    total_factor = max(scales) * _product(framework_factors)

    denominators = [_denominator_of_mean(term, script_factors) for term in terms]
    whole_loss_factors = [factor for factor in script_factors if factor in common and factor not in denominators]
    reductions = [
        "mean" if denominator else _reduction(term.operator)
        for term, denominator in zip(terms, denominators, strict=True)
    ]
    divided_by_count = False
    partly_divided_by_count = False
    if target_count is not None:
        divided_by_count = _divide_by(script_factors, target_count) or _divides_inside(tape.operators, target_count)
    if target_count:
        partly_divided_by_count = len({_divide_by(term.factors, target_count) for term in terms}) > 1
    return Loss(
        value=value / total_factor if total_factor else math.nan,
        factor=total_factor,
        scale=max(scales),
        partly_scaled=len(scales) > 1,
        own_weight=_product(whole_loss_factors),
        own_divisors=[factor.divisor for factor in whole_loss_factors if isinstance(factor.divisor, int | float)],
        own_factors=_on_every_term(script_factors, terms),
        reductions=reductions,
        targets=_number_of_targets(terms[0].operator) if len(terms) == 1 else None,
        divided_by_count=divided_by_count,
        partly_divided_by_count=partly_divided_by_count,
    )


def _on_every_term(factors: list[Factor], terms: list[Term]) -> list[float]:
    """Return the values of these factors that multiply every term, together or one by one."""
    by_term = [{factor.value for factor in term.factors if factor in factors} for term in terms]
    return sorted(set.intersection(*by_term))


def _terms(operators: list[Operator], root: Value, factor_modules: dict[Operator, str]) -> Iterator[Term]:
    """Walk back from the loss through its sums and factors, and yield each term at which the walk ends."""
    producers = {value: operator for operator in operators for value in operator.outputs if value}
    pending: list[tuple[Value, tuple[Factor, ...]]] = [(root, ())]
    while pending:
        value, factors = pending.pop()
        operator = producers.get(value)
        if operator and (factor := _factor(operator, factor_modules)):
            pending.append((operator.inputs[0], (*factors, factor)))
        elif operator and operator.inputs and _is_transparent(operator, producers, factor_modules):
            pending += ((summand, factors) for summand in dict.fromkeys(operator.inputs))
        else:
            yield Term(operator, factors)


def _is_transparent(operator: Operator, producers: dict[Value, Operator], factor_modules: dict[Operator, str]) -> bool:
    """Tell whether the terms of this operator's result are those of its inputs."""
    if _name(operator) in ("mean", "sum"):
        # A reduction ends a term, unless its input has been scaled or reduced already.
        inner = producers.get(operator.inputs[0])
        return inner is not None and (factor_modules.get(inner) == SCALER or _reduction(inner) is not None)
    return _name(operator) in TRANSPARENT


def _factor(operator: Operator, factor_modules: dict[Operator, str]) -> Factor | None:
    """Return the factor that an operator applies, or None if it does anything else."""
    name = _name(operator)
    if name not in ("mul", "div") or len(operator.inputs) != 1:
        return None
    first, second = operator.args
    if isinstance(first, Value):
        operand = second
    elif name == "mul":
        operand = first
    else:
        return None  # a constant over the taped value
    if isinstance(operand, Constant) or (torch.is_tensor(operand) and operand.numel() != 1):
        return None
    number = float(operand)
    if not number:
        return None
    module = factor_modules.get(operator, "")
    return Factor(number, module) if name == "mul" else Factor(1 / number, module, divisor=operand)


def _product(factors: Iterable[Factor]) -> float:
    return math.prod(factor.value for factor in factors)


def _denominator_of_mean(term: Term, script_factors: list[Factor]) -> Factor | None:
    """Return the division that turns a summed term into a mean, which is how a masked mean is written."""
    if not term.factors or _reduction(term.operator) != "sum":
        return None
    innermost = term.factors[-1]
    return innermost if innermost in script_factors and innermost.divisor is not None else None


def _divide_by(factors: Iterable[Factor], count: float) -> bool:
    return any(math.isclose(factor.value * count, 1, rel_tol=1e-6) for factor in factors)


def _divides_inside(operators: list[Operator], count: float) -> bool:
    """Tell whether any operator divides by a tensor that holds this count."""
    divisors = (operator.args[1] for operator in operators if _name(operator) == "div")
    return any(torch.is_tensor(divisor) and divisor.numel() == 1 and float(divisor) == count for divisor in divisors)


def _reduction(operator: Operator | None) -> str | None:
    """Return "mean" or "sum" if the operator reduces in that way."""
    if operator is None:
        return None
    if _name(operator) in ("mean", "sum"):
        return _name(operator)
    return REDUCTIONS.get(_arguments(operator).get("reduction", 0))


def _number_of_targets(operator: Operator | None) -> int | None:
    if operator is None or not _name(operator).startswith("nll_loss"):
        return None
    arguments = _arguments(operator)
    return int((arguments["target"] != arguments["ignore_index"]).sum())


def _arguments(operator: Operator) -> dict[str, Any]:
    """Return the arguments of a call by name, with the defaults of those that were left out."""
    declared = torch_internals.operator_schema(operator.function).arguments if _name(operator) else []
    defaults = {argument.name: argument.default_value for argument in declared}
    positional = dict(zip(defaults, operator.args, strict=False))
    return defaults | positional | operator.kwargs


def _name(operator: Operator) -> str:
    """Return the name of one of torch's operators, the same for its in-place form. A custom function has none."""
    packet = getattr(operator.function, "overloadpacket", None)
    return packet.__name__.removesuffix("_") if packet else ""
