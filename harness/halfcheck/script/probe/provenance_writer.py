"""Fills in the `Provenance` of each operator as it is taped: who called it, and where its constants came from."""

from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.script.probe import callers
from halfcheck.script.probe.dataflow import Dataflow, Origin, cache_error
from halfcheck.script.probe.provenance import SCALER, GraphBreak, Provenance, Summands
from halfcheck.script.probe.scopes import ScopedRecorder
from halfcheck.tape.recorder import aten
from halfcheck.tape.schemas import name_of_operator
from halfcheck.tape.tape import Operator, Value, flat, needed

SUMS = (aten.add, aten.add_, aten.sub, aten.sub_, aten.rsub)
PRODUCTS = (aten.mul, aten.mul_, aten.div, aten.div_)
MOST_ITEMS = 64


class ProvenanceWriter:
    """Follows a recorder, and also remembers the numbers that the script has read from taped tensors."""

    def __init__(self, recorder: ScopedRecorder, provenance: Provenance, dataflow: Dataflow) -> None:
        self._recorder, self._provenance, self._dataflow = recorder, provenance, dataflow
        self.item_sources: dict[float, Value] = {}
        """The latest numbers that `.item()` has returned, each with the value that it read."""
        self._has_read_fresh_item = False  # since the last backward pass, of a value that is newer than that
        self._from_earlier_passes: set[Value] = set()

    def end_pass(self) -> None:
        self.item_sources.clear()
        self._has_read_fresh_item = False
        self._from_earlier_passes = set(self._recorder.values.values())

    def note(self, operator: Operator, args: Any, result: Any) -> None:
        """Note an operator that has just been taped, with the arguments and the result that it really had."""
        function, provenance, scope = operator.function, self._provenance, self._recorder.scope
        origins = self._note_origins(operator, args)
        if function is torch_internals.ITEM:
            self._note_item(operator.inputs[0], result)
        elif function.overloadpacket in SUMS:
            self._note_sum(operator, args, result, origins)
        elif function is aten.detach.default and scope.in_framework_function:
            operator.function = aten.alias.default  # the function's backward pass hands the gradient on
        elif function is aten.detach.default:
            provenance.detach_lines[operator] = callers.source_line()
            if result.numel() == 1 and result.is_floating_point():
                provenance.detached_numbers[operator] = result.clone()
        elif function.overloadpacket in PRODUCTS:
            provenance.factor_modules[operator] = SCALER if scope.in_scaler else callers.calling_module()

    def note_graph_break(self, source: Value | None, rebuilt: Value | None) -> None:
        if source and rebuilt:
            inputs = flat(operator.inputs for operator in needed(self._recorder.operators, [source]))
            leaves = [self._provenance.leaves[value] for value in inputs if value in self._provenance.leaves]
            self._provenance.graph_breaks[rebuilt] = GraphBreak(leaves, callers.source_line())

    def _note_origins(self, operator: Operator, args: Any) -> dict[int, Origin]:
        is_taped, provenance = self._recorder.is_taped, self._provenance
        constants = {at: x for at, x in enumerate(args) if isinstance(x, torch.Tensor) and not is_taped(x)}
        origins = {at: origin for at, x in constants.items() if (origin := self._dataflow.origin(x))}
        if origins and not self._recorder.scope.in_scaler:
            provenance.origins[operator] = origins
        for origin in map(self._dataflow.origin, (x for x in flat(args) if not is_taped(x))):
            if origin and origin.gathered_at:
                provenance.gathering_lines[operator] = origin.gathered_at
        if name_of_operator(operator.function) in ("mul", "dot") and len(operator.inputs) == 1:
            for at, origin in origins.items():
                provenance.cache_errors[operator] = cache_error(origin, args[at], args[1 - at])
        return origins

    def _note_item(self, source: Value, number: Any) -> None:
        self._has_read_fresh_item |= source not in self._from_earlier_passes
        # A number has no identity, so it is recognised by its value. A whole number could come from anywhere.
        if isinstance(number, float) and number % 1:
            self.item_sources[number] = source
            if len(self.item_sources) > MOST_ITEMS:
                del self.item_sources[next(iter(self.item_sources))]

    def _note_sum(self, operator: Operator, args: Any, result: torch.Tensor, origins: dict[int, Origin]) -> None:
        numbers = [argument for argument in operator.args if isinstance(argument, float)]
        for number in numbers:
            self.note_graph_break(self.item_sources.get(number), self._recorder.values.get(id(result)))
        if result.numel() != 1:
            return
        if (numbers and self._has_read_fresh_item) or any(origin.weights for origin in origins.values()):
            self._provenance.number_lines[operator] = callers.source_line()
        summands = zip(operator.args[:2], args[:2], strict=True)
        taped = {value: x.detach().clone() for value, x in summands if isinstance(value, Value)}
        self._provenance.summands[operator] = Summands(callers.source_line(), taped)
