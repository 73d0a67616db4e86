"""Makes one list of operators from all of a step's passes, in which every exchange with other ranks can be seen.

A custom function that talks to other ranks is replaced by the operators of its forward pass, so its backward pass is
left out. The same goes for a hook that does.
"""

from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.replay import operators
from halfcheck.replay.stand_ins import logsumexp
from halfcheck.script.probe.parallel.log import ExchangeLog
from halfcheck.script.probe.parallel.messages import SEND_CALL, envelope_of
from halfcheck.script.probe.parallel.stages import Cuts
from halfcheck.script.probe.passes import ScriptHook, TapedPass
from halfcheck.tape.functions import CustomFunction, name_of_kernel
from halfcheck.tape.recorder import aten
from halfcheck.tape.schemas import name_of_operator
from halfcheck.tape.tape import Operator, Value, flat, needed, new_value

# The backward pass of torch's synchronized batch norm is the true adjoint, and its kernels have no derivative.
TRUSTED_MODULE = torch_internals.SYNC_BATCH_NORM_MODULE
IDENTITIES = ("alias", "clone", "detach", "view")


def talks(function: Any, log: ExchangeLog) -> bool:
    """Tell whether a custom function of the script exchanges tensors with other ranks, in either direction."""
    if not isinstance(function, CustomFunction) or function.kind.__module__ == TRUSTED_MODULE:
        return False
    return function.kind in log.backward_exchanges or any(
        envelope_of(each) or talks(each.function, log) for each in function.body
    )


def needs_other_ranks(taped: TapedPass) -> bool:
    """Tell whether a rank cannot replay a pass alone."""
    log = taped.log
    if log is None:
        return False
    if any(torch_internals.is_dtensor(leaf.tensor) for leaf in taped.leaves.values()):
        return True
    return any(each.function is SEND_CALL or talks(each.function, log) for each in taped.tape.operators)


def untried_kernels(taped: TapedPass) -> set[str]:
    """Return the custom kernels of a pass whose backward pass a joint replay takes on trust."""
    assert taped.log
    judged = (
        each.function for each in taped.tape.operators if talks(each.function, taped.log) or is_identity(each.function)
    )
    return taped.custom_kernels() - set(map(name_of_kernel, judged))


def is_identity(function: Any) -> bool:
    is_own = isinstance(function, CustomFunction) and function.results
    return bool(is_own) and all(name_of_operator(each.function) in IDENTITIES for each in function.body)


def can_be_opened(call: Operator) -> bool:
    """Tell whether the operators of a function's forward pass are all that it has computed."""
    function = call.function
    if any(output and not result for output, result in zip(call.outputs, function.results, strict=True)):
        return False
    is_foreign = (not isinstance(each.function, CustomFunction) for each in function.body)
    if any(
        foreign and operators.is_opaque(each.function) for foreign, each in zip(is_foreign, function.body, strict=True)
    ):
        return False
    tokens = [each.outputs[0] for each in function.body if each.function is SEND_CALL]
    behind = needed(function.body, filter(None, [*function.results, *tokens]))
    read = {*function.results, *flat(each.inputs for each in behind)}
    return not tokens or not read.isdisjoint(call.inputs)


class JointTape:
    """The operators of all passes in a log. Unless `is_shaped`, no hook or identity function changes a gradient."""

    def __init__(self, log: ExchangeLog, is_shaped: bool = True) -> None:
        self._log, self._is_shaped = log, is_shaped
        self.opaque: list[str] = []
        self.opened_from: dict[Operator, CustomFunction] = {}
        """For each operator that stands for a part of a custom function, that function."""
        self.leaves = dict(log.leaves)
        self.hooks: dict[Value, list[Any]] = {}
        self.has_shaping = False
        everything = dict(log.operators)
        for taped in log.passes:
            everything.update(dict.fromkeys(taped.tape.operators))
            self.leaves |= taped.leaves | taped.constant_leaves
            self._add_hooks(taped)
        taped_operators = sorted(everything, key=attrgetter("number"))
        self.cuts = Cuts(taped_operators, log.sources)
        self.losses: list[TapedPass] = []
        """The passes that start from a loss, and do not only hand on a gradient from the next stage."""
        self.mixed: set[TapedPass] = set()
        """Those among them that do both."""
        self._handing_on: set[Operator | None] = set()
        for taped in log.passes:
            losses, handing_on = self.cuts.split(taped.tape)
            self._handing_on.update(term.operator for term in handing_on)
            self.losses += [taped] if losses else []
            self.mixed.update([taped] if losses and handing_on else [])
        self._read = {value for each in taped_operators for value in each.inputs}
        self.operators = [new for each in self._with_arrivals(taped_operators) for new in self._rewritten(each)]

    def _add_hooks(self, taped: TapedPass) -> None:
        for value, hooks in taped.tape.hooks.items():
            own = (each for each in hooks if isinstance(each, ScriptHook))
            shaping = [each.function for each in own if each.changes_gradient and not each.communicates]
            self.has_shaping |= bool(shaping)
            self.hooks[value] = shaping if self._is_shaped else []

    def _with_arrivals(self, taped_operators: list[Operator]) -> Iterator[Operator]:
        """Compute each leaf that was received from that receive, just before it is first read."""
        waiting = dict(self.cuts.arrivals)
        for operator in taped_operators:
            for leaf in dict.fromkeys(value for value in operator.inputs if value in waiting):
                self.leaves.pop(leaf, None)
                yield _alias(waiting.pop(leaf), leaf)
            yield operator

    def _rewritten(self, operator: Operator) -> Iterator[Operator]:
        function = operator.function
        if operator in self._handing_on:
            yield Operator(aten.clone.default, (torch.zeros(()),), {}, [], operator.outputs[:1], differentiable=False)
        elif operator in self.cuts.bridged and not envelope_of(operator):
            yield _attached(operator)
        elif talks(function, self._log) and not can_be_opened(operator):
            self.opaque.append(function.kind.__name__)
            yield operator
        elif talks(function, self._log) or (is_identity(function) and not self._is_shaped):
            yield from self._opened(operator)
        elif operator.differentiable and isinstance(operator.kwargs.get("out"), Value):
            yield from _without_out(operator)
        elif logsumexp.can_replace(operator) and operator.outputs[1] in self._read:
            yield logsumexp.in_place_of(operator)
        else:
            self.has_shaping |= is_identity(function)
            yield operator

    def _opened(self, call: Operator) -> Iterator[Operator]:
        function = call.function
        self._read.update(filter(None, function.results), *(each.inputs for each in function.body))
        results = zip(function.results, call.outputs, strict=True)
        aliases = [_alias(result, output) for result, output in results if output]
        for inner in (*function.body, *aliases):
            for operator in self._rewritten(inner if envelope_of(inner) else _attached(inner, call.differentiable)):
                self.opened_from.setdefault(operator, function)
                yield operator


def _alias(source: Value, result: Value) -> Operator:
    return Operator(aten.alias.default, (source,), {}, [source], [result], differentiable=True)


def _attached(operator: Operator, is_differentiable: bool = True) -> Operator:
    function = aten.alias.default if operator.function is aten.detach.default else operator.function
    return replace(operator, function=function, differentiable=is_differentiable)


def _without_out(operator: Operator) -> Iterator[Operator]:
    """Autograd refuses `out=`, which a custom function is free to use."""

    def inputs_of(function: Any) -> list[tuple[str, str]]:
        arguments = torch_internals.operator_schema(function).arguments
        return [(each.name, str(each.type)) for each in arguments if each.name != "out"]

    packet, target = operator.function.overloadpacket, operator.kwargs["out"]
    overloads = (getattr(packet, name) for name in packet.overloads())
    others = (each for each in overloads if each is not operator.function)
    plain = next((each for each in others if inputs_of(each) == inputs_of(operator.function)), None)
    if plain is None:
        yield operator
        return
    kwargs = {key: x for key, x in operator.kwargs.items() if key != "out"}
    inputs = [x for x in flat((*operator.args, *kwargs.values())) if isinstance(x, Value)]
    result = new_value(target.dtype, target.shape)
    yield replace(operator, function=plain, kwargs=kwargs, inputs=inputs, outputs=[result], written=[])
    yield replace(operator, function=aten.copy_.default, args=(target, result), kwargs={}, inputs=[target, result])
