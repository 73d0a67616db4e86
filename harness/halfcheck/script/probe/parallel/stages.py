"""Finds where a pipeline has cut the autograd graph between its stages, so that a replay can join it again.

A stage sends a detached result. The next one makes a new leaf of it, and later sends that leaf's gradient back, from
which the first stage starts a backward pass of its own. Such a pass has no loss: the replay finds its gradient anew.
"""

from collections.abc import Iterator

from halfcheck.replay import operators
from halfcheck.script.probe.parallel.messages import RECEIVE_CALL, SEND_CALL
from halfcheck.script.probe.provenance import Provenance
from halfcheck.script.probe.terms import REDUCING, LossGraph, Term
from halfcheck.tape.functions import CustomFunction
from halfcheck.tape.schemas import name_of_operator
from halfcheck.tape.tape import Operator, Tape, Value


class Cuts:
    """The cuts among some operators. `sources` has the value that each new leaf's tensor had before."""

    def __init__(self, taped: list[Operator], sources: dict[Value, Value]) -> None:
        self._producers = {value: operator for operator in taped for value in operator.outputs if value}
        self._landings = {value.memory: each for each in taped for value in each.written}
        self.bridged: set[Operator] = set()
        """The detaches and the other moves through which the gradient is to flow after all."""
        self.arrivals: dict[Value, Value] = {}
        """Each leaf that is a received tensor, with the value that it is made from."""
        self.wanted: set[Operator] = set()
        """The receives behind those leaves."""
        self.continued: set[Operator] = set()
        """The sends whose tensor a backward pass starts from."""
        self._sends: dict[Value, list[Operator]] = {}
        for leaf, source in sources.items():
            moves = list(self._moves_behind(source))
            if moves and moves[-1].function is RECEIVE_CALL:
                self.arrivals[leaf] = source
                self.wanted.add(moves[-1])
                self.bridged.update(moves)
        for send in (each for each in taped if each.function is SEND_CALL and each.args[0].exchange.kind == "send"):
            moves = list(self._moves_behind(send.inputs[0]))
            self.bridged.update(moves)
            for value in (value for move in moves for value in move.inputs):
                self._sends.setdefault(value, []).append(send)

    def split(self, tape: Tape) -> tuple[list[Term], list[Term]]:
        """Return the terms of a pass that are losses, and those that hand on the gradient of a tensor that was sent."""
        terms = list(LossGraph(tape, Provenance()).terms())
        handing_on = [term for term in terms if term.operator and self._hands_on(term.operator)]
        return [term for term in terms if term not in handing_on], handing_on

    def _hands_on(self, operator: Operator) -> bool:
        if name_of_operator(operator.function) not in (*REDUCING, "dot"):
            return _only_sends(operator)
        factors = operator.inputs
        product = self._producers.get(factors[0])
        if product and name_of_operator(product.function) == "mul":
            factors = product.inputs
        for factor in factors:
            values = [factor, *(value for move in self._moves_behind(factor) for value in move.inputs)]
            sends = [send for value in values for send in self._sends.get(value, ())]
            is_weighted = factors is not operator.inputs or len(operator.args) > 1 and len(factors) > 1
            if sends and is_weighted and all(self._is_given(other) for other in factors if other is not factor):
                self.continued.update(sends)
                return True
            if (producer := self._producers.get(values[-1])) and _only_sends(producer):
                return True
        return False

    def _is_given(self, value: Value) -> bool:
        """Tell whether a value has been received, and has at most been moved or scaled since."""
        operator = self._producers.get(value)
        while operator and operator.function is not RECEIVE_CALL and len(operator.inputs) == 1:
            operator = self._producers.get(operator.inputs[0])
        return operator is not None and (operator.function is RECEIVE_CALL or not operator.inputs)

    def _moves_behind(self, value: Value) -> Iterator[Operator]:
        """Yield the operators that have only moved or cast a value, from the last back to a receive."""
        while operator := self._producers.get(value):
            landing = self._landings.get(value.memory)
            if landing and not operator.inputs and name_of_operator(landing.function) == "copy":
                yield landing  # a receive into a part of a buffer
                value = landing.inputs[-1]
                continue
            if operator.function is RECEIVE_CALL:
                yield operator
                return
            if len(operator.inputs) != 1 or operators.traits_of(operator.function).rounds:
                return
            yield operator
            value = operator.inputs[0]


def _only_sends(operator: Operator) -> bool:
    """Tell whether a custom function sends a tensor and receives none. Its backward pass fetches the gradient."""
    if not isinstance(operator.function, CustomFunction):
        return False
    functions = [each.function for each in operator.function.body]
    return any(each is SEND_CALL for each in functions) and not any(each is RECEIVE_CALL for each in functions)
