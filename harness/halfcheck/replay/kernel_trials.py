"""Chooses which calls of the custom kernels on a tape have their backward pass tried, and runs those trials."""

import inspect
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from halfcheck import torch_internals
from halfcheck.replay import operators
from halfcheck.replay.custom_backward import TrialResult, try_backward_passes
from halfcheck.replay.weights import ReplayWeights
from halfcheck.tape.functions import CustomFunction, name_of_kernel
from halfcheck.tape.tape import Operator, Tape, Value, flat
from halfcheck.words import place

MOST_CALLS = 4  # of one kernel, each with other shapes or settings


def custom_kernels(tape: Tape) -> set[str]:
    """Return the names of the functions on a tape that are not torch's own, and have no stand-in."""
    opaque = filter(operators.is_opaque, {operator.function for operator in tape.operators})
    return {name_of_kernel(function) for function in opaque if not _is_torchs(function)}


def try_kernels(tape: Tape, weights: ReplayWeights, names: Collection[str]) -> list[tuple[Operator, TrialResult]]:
    """Try one call of each of these kernels for each way in which it is called."""
    samples: dict[object, Operator] = {}
    counts: Counter[str] = Counter()
    for operator in tape.operators:
        name = name_of_kernel(operator.function)
        if name in names and operator.differentiable and counts[name] < MOST_CALLS:
            way = (name, *map(_kind_of, flat([*operator.args, *operator.kwargs.values()])))
            counts[name] += way not in samples
            samples.setdefault(way, operator)
    return _results(tape, weights, list(samples.values())) if samples else []


def place_of_backward(function: Any) -> str | None:
    """Return the line at which a kernel's backward pass is defined, if that is written in Python."""
    is_function = isinstance(function, CustomFunction)
    backward = function.kind.backward if is_function else torch_internals.registered_backward(function)
    code = getattr(inspect.unwrap(backward), "__code__", None) if backward else None
    return place(code.co_filename, code.co_firstlineno) if code else None


def _is_torchs(function: Any) -> bool:
    return isinstance(function, CustomFunction) and function.kind.__module__.startswith("torch.")


def _kind_of(argument: Any) -> object:
    if isinstance(argument, Value):
        return argument.shape
    return argument if isinstance(argument, bool | int | str | None) else type(argument)


def _results(tape: Tape, weights: ReplayWeights, calls: list[Operator]) -> list[tuple[Operator, TrialResult]]:
    """A kernel may refuse other inputs than its own, or need other ranks. That must not cost the others their trial."""
    with suppress(Exception):
        return list(try_backward_passes(tape, weights, calls))
    if len(calls) == 1:
        return [(calls[0], TrialResult("unknown"))]
    return [result for call in calls for result in _results(tape, weights, [call])]
