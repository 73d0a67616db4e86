"""Describes a loss by the weights of its terms, and tells a framework's factors from the script's own.

Who called each multiplication decides whose factor it is.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import torch

from halfcheck.record.passes import Loss
from halfcheck.script.probe.provenance import SCALER, Provenance
from halfcheck.script.probe.terms import Factor, LossGraph, Term
from halfcheck.spec.objective import is_same_factor
from halfcheck.tape.schemas import JUMPS, name_of_operator
from halfcheck.tape.tape import Operator, Tape, Value, flat, needed


def take_apart(
    tape: Tape,
    provenance: Provenance,
    *,
    value: float,
    is_framework_module: Callable[[str], bool],
    engine_scale: float | None = None,
    target_count: float | None = None,
) -> Loss:
    """Describe the loss of a tape, whose number is `value`.

    `engine_scale` is the loss scale of the engine, if there is one. `target_count` is the number of targets that a
    framework has handed to the loss function to divide by.
    """

    def is_scale(factor: Factor) -> bool:
        return factor.module == SCALER or (is_framework_module(factor.module) and factor.value == engine_scale)

    graph = LossGraph(tape, provenance)
    all_terms = list(graph.terms())
    detached = [term for term in all_terms if term.operator in provenance.detach_lines]
    cut_off = _cut_off_values(tape)
    live = [term for term in all_terms if not term.operator or cut_off.isdisjoint(term.operator.outputs)]
    terms = live or all_terms or [Term(None, ())]
    dead_terms = [
        *_detached_terms(tape, detached, terms, provenance),
        *_cut_off_summands(tape, graph.sums, cut_off, [*detached, *terms], provenance),
        *_numbers(graph.sums, provenance),
    ]
    provenance.past_terms.update(term.operator for term in terms if term.operator)
    all_factors = list(dict.fromkeys(factor for term in terms for factor in term.factors))
    common = [factor for factor in terms[0].factors if all(factor in term.factors for term in terms)]
    framework_factors = [factor for factor in common if is_framework_module(factor.module) and not is_scale(factor)]
    script_factors = [factor for factor in all_factors if factor not in framework_factors and not is_scale(factor)]
    scales = {_product(filter(is_scale, term.factors)) for term in terms}
    total_factor = max(scales) * _product(framework_factors)

    own = [[factor for factor in term.factors if factor in script_factors] for term in terms]
    denominators = [_denominator_of_mean(term, factors) for term, factors in zip(terms, own, strict=True)]
    weights = [[each for each in factors if each not in mean] for factors, mean in zip(own, denominators, strict=True)]
    whole_loss_factors = [factor for factor in weights[0] if all(factor in factors for factors in weights)]
    reductions = ["mean" if mean else term.reduction for term, mean in zip(terms, denominators, strict=True)]
    divided = [target_count is not None and _divide_by(factors, target_count) for factors in own]
    undivided = [factors for factors, is_divided in zip(own, divided, strict=True) if not is_divided]
    return Loss(
        value=value / total_factor if total_factor else math.nan,
        factor=total_factor,
        scale=max(scales),
        partly_scaled=len(scales) > 1,
        own_weight=_product(whole_loss_factors),
        own_divisors=[factor.divisor for factor in whole_loss_factors if isinstance(factor.divisor, int | float)],
        own_factors=sorted(set.intersection(*({factor.value for factor in factors} for factors in weights))),
        reductions=reductions,
        totals=[
            [abs(_product(factors)) * size for size in term.sizes] for term, factors in zip(terms, own, strict=True)
        ],
        sum_is_divided=any(
            reduction == "sum" and any(factor.divisor is not None for factor in factors)
            for reduction, factors in zip(reductions, weights, strict=True)
        ),
        targets=terms[0].targets if len(terms) == 1 else None,
        divided_by_count=any(divided) or (target_count is not None and _divides_inside(tape.operators, target_count)),
        undivided_factors=[[factor.value for factor in factors] for factors in undivided] if any(divided) else [],
        crossed_rows=next(filter(None, map(graph.crossed_rows, terms)), None),
        gathered_at=next(filter(None, map(provenance.gathering_lines.get, tape.operators)), None),
        dead_terms=dead_terms,
    )


def _denominator_of_mean(term: Term, factors: list[Factor]) -> list[Factor]:
    """Return the factors that make the weights of a summed term add up to 1, if any do."""
    if term.reduction != "sum":
        return []
    for candidate in (*([factor] for factor in reversed(factors)), factors):
        if candidate and any(is_same_factor(_product(candidate) * size, 1) for size in term.sizes):
            return candidate
    return []


def _detached_terms(
    tape: Tape, detached: list[Term], others: list[Term], provenance: Provenance
) -> Iterator[tuple[str, float]]:
    """Yield the detached terms, but not one that has had its own pass, or that corrects the value of another."""
    for term in detached:
        assert term.operator
        behind = needed(tape.operators, term.operator.inputs)
        if not any(other.operator in behind for other in others) and provenance.past_terms.isdisjoint(behind):
            yield (
                provenance.detach_lines[term.operator],
                float(provenance.detached_numbers.get(term.operator, math.nan)),
            )


def _cut_off_values(tape: Tape) -> set[Value]:
    """Return the values that depend on weights only through a detach or a jump, and so hand them no gradient."""
    live, cut_off = set(tape.weights), set[Value]()
    for operator in tape.operators:
        name = name_of_operator(operator.function)
        results = set(filter(None, operator.outputs))
        if name != "detach" and name not in JUMPS and not live.isdisjoint(operator.inputs):
            live |= results
        elif not (live.isdisjoint(operator.inputs) and cut_off.isdisjoint(operator.inputs)):
            cut_off |= results
    return cut_off


def _cut_off_summands(
    tape: Tape, sums: list[Operator], cut_off: set[Value], others: list[Term], provenance: Provenance
) -> Iterator[tuple[str, float]]:
    """Yield each such value that is added to the loss, unless it is computed from another term or an earlier loss."""
    for summands in filter(None, map(provenance.summands.get, sums)):
        for value in cut_off & summands.numbers.keys():
            behind = needed(tape.operators, [value])
            if not any(other.operator in behind for other in others) and provenance.past_terms.isdisjoint(behind):
                yield summands.source_line, float(summands.numbers[value])


def _numbers(sums: list[Operator], provenance: Provenance) -> Iterator[tuple[str, float]]:
    """Yield each constant summand that may have been computed from the weights."""
    for operator in sums:
        if line := provenance.number_lines.get(operator):
            for argument in flat(operator.args[:2]):
                if not isinstance(argument, Value):
                    yield line, float(argument)


def _product(factors: Iterable[Factor]) -> float:
    return math.prod(factor.value for factor in factors)


def _divide_by(factors: Iterable[Factor], count: float) -> bool:
    return any(math.isclose(factor.value * count, 1, rel_tol=1e-6) for factor in factors)


def _divides_inside(operators: list[Operator], count: float) -> bool:
    """Tell whether any operator divides by a tensor that holds this count."""
    divisors = (operator.args[1] for operator in operators if name_of_operator(operator.function) == "div")
    return any(torch.is_tensor(divisor) and divisor.numel() == 1 and float(divisor) == count for divisor in divisors)
