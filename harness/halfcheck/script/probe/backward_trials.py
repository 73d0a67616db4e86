"""Has the backward pass of each custom kernel tried once, in the first step that uses it."""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from halfcheck import torch_internals
from halfcheck.record.kernels import BackwardTrial
from halfcheck.replay.custom_backward import TrialResult, try_backward_passes
from halfcheck.script.probe import callers
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.replays import in_true_fp32
from halfcheck.tape.functions import CustomFunction, name_of_kernel
from halfcheck.tape.tape import Operator, Value, flat

MOST_CALLS = 4  # of one kernel, each with other shapes or settings


class BackwardTrials:
    """Remembers which kernels have been tried."""

    def __init__(self) -> None:
        self._tried: set[str] = set()

    def of(self, passes: Iterable[TapedPass]) -> Iterator[BackwardTrial]:
        for taped in passes:
            if names := taped.custom_kernels() - self._tried:
                for operator, result in _results(taped, _samples(taped, names)):
                    name = name_of_kernel(operator.function)
                    self._tried.add(name)
                    place = _definition(operator.function) or taped.source_line
                    yield BackwardTrial(name, place, result.outcome, result.position + 1, result.error)


def _samples(taped: TapedPass, names: set[str]) -> list[Operator]:
    """Return one call of each kernel for each way in which it is called."""
    samples: dict[object, Operator] = {}
    counts: Counter[str] = Counter()
    for operator in taped.tape.operators:
        name = name_of_kernel(operator.function)
        if name in names and operator.differentiable and counts[name] < MOST_CALLS:
            way = (name, *map(_kind_of, flat([*operator.args, *operator.kwargs.values()])))
            counts[name] += way not in samples
            samples.setdefault(way, operator)
    return list(samples.values())


def _kind_of(argument: Any) -> object:
    if isinstance(argument, Value):
        return argument.shape
    return argument if isinstance(argument, bool | int | str | None) else type(argument)


def _results(taped: TapedPass, operators: list[Operator]) -> list[tuple[Operator, TrialResult]]:
    """A kernel may refuse other inputs than its own, or need other ranks. That must not cost the others their trial."""
    with in_true_fp32(taped), suppress(Exception):
        weights = taped.replay_weights(taped.reached, lambda *_: None)
        return list(try_backward_passes(taped.tape, weights, operators)) if operators else []
    if len(operators) == 1:
        return [(operators[0], TrialResult("unknown"))]
    return [result for operator in operators for result in _results(taped, [operator])]


def _definition(function: Any) -> str | None:
    is_function = isinstance(function, CustomFunction)
    backward = function.kind.backward if is_function else torch_internals.registered_backward(function)
    code = getattr(inspect.unwrap(backward), "__code__", None) if backward else None
    return callers.place(code.co_filename, code.co_firstlineno) if code else None
