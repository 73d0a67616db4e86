"""Rewrites the dtypes on a tape, so that a replay rounds at some places only, or in another format.

A replay rounds a value, and its gradient, wherever the value's dtype is half. So the place that makes a value answers
for its rounding, and a place is moved to fp32 by giving its results that dtype.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.replay import kernels, operators
from halfcheck.spec.precision import HALF
from halfcheck.tape.functions import CustomFunction
from halfcheck.tape.tape import Constant, Operator, Tape, Value, mapped, new_value


def rounding_only_at(tape: Tape, rounds: Callable[[Operator], bool]) -> Tape:
    """Return a tape on which these operators round as they did, and all others compute in fp32."""
    rewriter = _Rewriter(tape)
    rewriter.values |= {value: _as(value, torch.float32) for value in tape.weights}
    for operator in tape.operators:
        if kernels.has_no_fp32_form(operator.function):
            rewriter.add(operator, keeps_dtypes=True, casts_inputs=True)
        elif not makes_rounding_errors(operator):
            rewriter.add(operator, keeps_dtypes=not rewriter.has_wider_input(operator))
        else:
            is_real = rounds(operator) and operators.traits_of(operator.function).accumulates
            rewriter.add(operator, keeps_dtypes=rounds(operator), casts_inputs=is_real)
    return rewriter.finish()


def with_fp32_at(tape: Tape, is_moved: Callable[[Operator], bool]) -> Tape:
    """Return the tape of the same script if these operators computed in fp32.

    As in torch, whatever reads such a result goes on in fp32, until a product or a cast brings it back to half.
    """
    rewriter = _Rewriter(tape)
    for operator in tape.operators:
        if kernels.has_no_fp32_form(operator.function) or (_needs_one_dtype(operator) and not is_moved(operator)):
            rewriter.add(operator, keeps_dtypes=True, casts_inputs=True)
        else:
            is_promoted = rewriter.has_wider_input(operator) and not _narrows(operator)
            rewriter.add(operator, keeps_dtypes=not (is_moved(operator) or is_promoted))
    return rewriter.finish()


def in_other_format(tape: Tape, half: torch.dtype) -> Tape:
    """Return a tape on which all that was in half precision is in this dtype."""
    rewriter = _Rewriter(tape, half)
    rewriter.values |= {value: _as(value, half) for value in tape.weights}
    for operator in tape.operators:
        rewriter.add(operator, keeps_dtypes=True)
    return rewriter.finish()


def makes_rounding_errors(operator: Operator) -> bool:
    """Tell whether an operator has a result in half that is not just a copy or a view of half values."""
    traits = operators.traits_of(operator.function)
    return half_dtype_of(operator) is not None and (traits.rounds or traits.accumulates or _narrows(operator))


def half_dtype_of(operator: Operator) -> torch.dtype | None:
    dtypes = (value.dtype for value in operator.outputs if value)
    return next((dtype for dtype in dtypes if dtype in HALF), getattr(operator.function, "half", None))


def _narrows(operator: Operator) -> bool:
    """Tell whether an operator makes half values of wider ones, or of whole numbers."""
    sources = (x for x in operator.args[:2] if isinstance(x, Value | Constant | torch.Tensor))
    is_cast = operator.function in (torch_internals.TO_COPY, torch.ops.aten.copy_.default)
    return is_cast and any(source.dtype != half_dtype_of(operator) for source in sources)


def _needs_one_dtype(operator: Operator) -> bool:
    traits = operators.traits_of(operator.function)
    is_kernel = traits.operands or traits.rounds_inside or (traits.accumulates and traits.rounds)
    return bool(is_kernel or isinstance(operator.function, CustomFunction)) and half_dtype_of(operator) is not None


def _as(value: Value, dtype: torch.dtype) -> Value:
    return replace(value, dtype=dtype) if value.dtype in HALF and value.dtype != dtype else value


class _Rewriter:
    """Copies a tape, operator by operator. With `half`, that dtype takes the place of both half dtypes."""

    def __init__(self, tape: Tape, half: torch.dtype | None = None) -> None:
        self.values: dict[Value, Value] = {}
        self._tape, self._half = tape, half
        self._operators: list[Operator] = []

    def has_wider_input(self, operator: Operator) -> bool:
        """A tensor with no dimensions does not widen one that has some."""
        has_dimensions = any(value.shape for value in operator.inputs)
        inputs = (value for value in operator.inputs if value.shape or not has_dimensions)
        return any(value.dtype in HALF and self._new(value).dtype not in HALF for value in inputs)

    def add(self, operator: Operator, keeps_dtypes: bool, casts_inputs: bool = False) -> None:
        inputs = {value: self._new(value) for value in operator.inputs}
        for value in inputs:
            if casts_inputs and inputs[value].dtype != value.dtype:
                if value in operator.written:  # a cast would take the write away from its views
                    keeps_dtypes = False
                else:
                    inputs[value] = self._cast(inputs[value], value.dtype, operator)
        half = self._half if keeps_dtypes else torch.float32
        outputs = [value and _as(value, half or value.dtype) for value in operator.outputs]
        self.values |= {old: new for old, new in zip(operator.outputs, outputs, strict=True) if old and new}
        function = operator.function
        if isinstance(function, CustomFunction) and function.half and half:
            function = replace(function, half=half if keeps_dtypes else None)

        def argument(x: Any) -> Any:
            return inputs[x] if isinstance(x, Value) else self._constant(x)

        rewritten = replace(
            operator,
            original=operator.original or operator,
            function=function,
            args=tuple(mapped(argument, operator.args)),
            kwargs=dict(zip(operator.kwargs, mapped(argument, operator.kwargs.values()), strict=True)),
            inputs=[inputs[value] for value in operator.inputs],
            outputs=outputs,
            written=[self._new(value) if value not in inputs else inputs[value] for value in operator.written],
        )
        self._operators.append(rewritten)

    def finish(self) -> Tape:
        tape = self._tape
        return replace(
            tape,
            operators=self._operators,
            weights={self._new(value): name for value, name in tape.weights.items()},
            hooks={self._new(value): hooks for value, hooks in tape.hooks.items()},
            loss=self._new(tape.loss),
        )

    def _new(self, value: Value) -> Value:
        return self.values.get(value, value)

    def _cast(self, value: Value, dtype: torch.dtype, reader: Operator) -> Value:
        cast = new_value(dtype, value.shape)
        call = Operator(torch_internals.TO_COPY, (value,), {"dtype": dtype}, [value], [cast], reader.differentiable)
        call.site = reader.site
        self._operators.append(call)
        return cast

    def _constant(self, x: Any) -> Any:
        if self._half and torch.is_tensor(x) and x.dtype in HALF and x.dtype != self._half:
            is_mask = x == torch.finfo(x.dtype).min
            return x.to(self._half).masked_fill_(is_mask, torch.finfo(self._half).min)
        return self._half if self._half and isinstance(x, torch.dtype) and x in HALF else x
