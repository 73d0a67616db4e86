"""Puts the operators behind a tape's constants on that tape, each just before its result is first needed."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.script.probe.lineages import Call, Lineages, View, Written
from halfcheck.spec.precision import roundoff
from halfcheck.tape.sites import Site
from halfcheck.tape.tape import Constant, Layout, Operator, Tape, Value, flat, mapped, needed, new_value
from halfcheck.tensors import store
from halfcheck.tensors.values import norm

aten = torch.ops.aten
CASTS = {torch_internals.TO_COPY: 0, aten.copy_.default: 1}  # each with the position of its source


def extended(tape: Tape, lineages: Lineages) -> Tape:
    """Return a tape that computes each constant anew whose lineage still gives that constant."""
    builder = _Builder()
    constants = {id(x): x for operator in tape.operators for x in _arguments(operator) if _is_constant(x)}
    values = {
        key: builder.value(lineages.of_constants[x]) for key, x in constants.items() if x in lineages.of_constants
    }
    faithful = _faithful(builder.operators, {value: constants[key] for key, value in values.items()})
    values = {key: value for key, value in values.items() if value in faithful}
    waiting, operators = needed(builder.operators, faithful), list[Operator]()
    for operator in tape.operators:
        if read := [values[id(x)] for x in _arguments(operator) if id(x) in values]:
            due = dict.fromkeys(needed(waiting, read))
            operators += due
            waiting = [each for each in waiting if each not in due]
            operator = _with_values(operator, values)
        operators.append(operator)
    return replace(tape, operators=operators)


def _arguments(operator: Operator) -> Iterator[Any]:
    return flat((*operator.args, *operator.kwargs.values()))


def _is_constant(x: Any) -> bool:
    return isinstance(x, torch.Tensor | Constant)


def _with_values(operator: Operator, values: dict[int, Value]) -> Operator:
    def swap(x: Any) -> Any:
        return values.get(id(x), x)

    kwargs = dict(zip(operator.kwargs, mapped(swap, operator.kwargs.values()), strict=True))
    swapped = replace(operator, args=tuple(mapped(swap, operator.args)), kwargs=kwargs)
    return replace(swapped, inputs=[x for x in _arguments(swapped) if isinstance(x, Value)])


def _faithful(operators: list[Operator], constants: dict[Value, torch.Tensor | Constant]) -> set[Value]:
    """Run the lineages in their own dtypes. One is off if a tensor that it borrowed has been changed or freed since."""
    uses = Counter(value for operator in operators for value in operator.inputs)
    tensors: dict[Value, torch.Tensor] = {}
    faithful = set()

    def decode(x: Any) -> Any:
        x = tensors[x] if isinstance(x, Value) else x.value if isinstance(x, Constant) else x
        if torch.is_tensor(x) and x.numel() and not x.untyped_storage().nbytes():
            raise KeyError("the tensor has been freed")
        return x

    for operator in operators:
        try:
            kwargs = dict(zip(operator.kwargs, mapped(decode, operator.kwargs.values()), strict=True))
            results = flat([operator.function(*mapped(decode, operator.args), **kwargs)])
        except Exception:  # it lacks an input, or a borrowed tensor now has other indices or another shape
            results = iter(())
        for value, result in zip(operator.outputs, results, strict=False):
            if value and value in constants and _is_close(result, constants[value]):
                faithful.add(value)
            if value and uses[value]:
                tensors[value] = result
        uses.subtract(operator.inputs)
        for value in (each for each in operator.inputs if not uses[each]):
            tensors.pop(value, None)
    return faithful


def _is_close(result: torch.Tensor, constant: torch.Tensor | Constant) -> bool:
    """A kernel may round otherwise when it runs again, as on another number of threads."""
    real = constant.load() if isinstance(constant, Constant) else constant
    if result.shape != real.shape:
        return False
    apart = (result.float() - real.float()).masked_fill_(result == real, 0)
    return norm(apart) <= roundoff(torch.bfloat16) * norm(real.float().nan_to_num(0, 0, 0))


class _Builder:
    """Turns lineages into operators that write to nothing which exists already."""

    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self._results: dict[Call, list[Value | None]] = {}
        self._wholes: dict[Written, Value] = {}
        self._views: dict[View, Value] = {}

    def value(self, view: View) -> Value:
        """Add what is needed for a view. A chain may be too long for recursion."""
        pending = [view.storage]
        while pending:
            sources = [each for each in _sources(pending[-1]) if each.call not in self._results]
            if sources:
                pending += sources
            elif (written := pending.pop()).call not in self._results:
                self._add_call(written)
        return self._view(view)

    def _add_call(self, written: Written) -> None:
        call = written.call

        def encode(x: Any) -> Any:
            if isinstance(x, View):
                return self._view(x)
            return Constant(x) if torch.is_tensor(x) and x.is_floating_point() and store.is_large(x.nbytes) else x

        args = mapped(encode, call.args)
        if call.function in CASTS and not isinstance(source := args[CASTS[call.function]], Value):
            # A replay rounds at a cast only if it sees that the source has another dtype.
            args[CASTS[call.function]] = self._add(
                aten.alias.default, [source], source.dtype, _shape_of(source), call.site
            )
        outputs = [result and new_value(result[0], result[1].shape) for result in call.results]
        target = None
        if written.earlier is not None:
            dtype, layout = _result_of(written)
            part = self._add(aten.as_strided.default, [self._earlier(written), *layout], dtype, layout.shape, call.site)
            args[0] = target = self._add(aten.clone.default, [part], dtype, layout.shape, call.site)
            outputs = [replace(target)]
        kwargs = dict(zip(call.kwargs, mapped(encode, call.kwargs.values()), strict=True))
        self._append(call.function, args, kwargs, outputs, call.site).written = [target] if target else []
        self._results[call] = outputs

    def _view(self, view: View) -> Value:
        written = view.storage
        dtype, layout = _result_of(written)
        result = self._results[written.call][written.index]
        if view.layout == layout and result:
            return result
        if view not in self._views:
            arguments = [self._whole(written), *view.layout]
            self._views[view] = self._add(
                aten.as_strided.default, arguments, dtype, view.layout.shape, written.call.site
            )
        return self._views[view]

    def _whole(self, written: Written) -> Value:
        """Return the flat contents of a storage."""
        if written not in self._wholes:
            (dtype, layout), site = _result_of(written), written.call.site
            result, shape = self._results[written.call][written.index], (written.size,)
            if written.earlier is None and math.prod(layout.shape) == written.size:
                in_order = sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis])
                permuted = self._add(aten.permute.default, [result, in_order], dtype, layout.shape, site)
                whole = self._add(aten.view.default, [permuted, shape], dtype, shape, site)
                self._wholes[written] = self._add(aten.clone.default, [whole], dtype, shape, site)
            else:
                arguments = [self._earlier(written), result, *layout]
                self._wholes[written] = self._add(aten.as_strided_scatter.default, arguments, dtype, shape, site)
        return self._wholes[written]

    def _earlier(self, written: Written) -> Value | torch.Tensor:
        if isinstance(written.earlier, Written):
            return self._whole(written.earlier)
        if written.earlier is not None:
            return written.earlier
        result = self._results[written.call][written.index]
        dtype, _ = _result_of(written)
        return self._add(aten.new_zeros.default, [result, (written.size,)], dtype, (written.size,), written.call.site)

    def _add(self, function: Any, args: list[Any], dtype: torch.dtype, shape: tuple[int, ...], site: Site) -> Value:
        value = new_value(dtype, shape)
        self._append(function, args, {}, [value], site)
        return value

    def _append(
        self, function: Any, args: list[Any], kwargs: dict[str, Any], outputs: list[Any], site: Site
    ) -> Operator:
        inputs = [x for x in flat((*args, *kwargs.values())) if isinstance(x, Value)]
        self.operators.append(Operator(function, tuple(args), kwargs, inputs, outputs, differentiable=False, site=site))
        return self.operators[-1]


def _shape_of(root: torch.Tensor | Constant) -> tuple[int, ...]:
    return root.value.shape if isinstance(root, Constant) else root.shape


def _sources(written: Written) -> Iterator[Written]:
    yield from (x.storage for x in flat((*written.call.args, *written.call.kwargs.values())) if isinstance(x, View))
    if isinstance(written.earlier, Written):
        yield written.earlier


def _result_of(written: Written) -> tuple[torch.dtype, Layout]:
    result = written.call.results[written.index]
    assert result
    return result
