"""Sums a joint tape up as a small graph of layers, messages and losses, which the supervisor can join with others."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.record.parallel import (
    BackwardExchange,
    Exchange,
    Holding,
    LayerNode,
    LossNode,
    Node,
    RankGraph,
    ReceivedMessage,
    SentMessage,
)
from halfcheck.record.passes import BackwardPass
from halfcheck.replay.kernel_trials import place_of_backward
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.parallel import dtensors
from halfcheck.script.probe.parallel.joint_tape import JointTape
from halfcheck.script.probe.parallel.log import ExchangeLog
from halfcheck.script.probe.parallel.messages import SEND_CALL, Envelope, envelope_of
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.provenance import Leaf
from halfcheck.tape.functions import CustomFunction
from halfcheck.tape.schemas import name_of_operator
from halfcheck.tape.tape import Constant, Operator, Value, flat
from halfcheck.tensors.values import digest


class GraphBuilder:
    """Follows, for each memory, the latest nodes behind its contents and the weights that have met nothing yet."""

    def __init__(self, tape: JointTape, log: ExchangeLog, names: WeightNames) -> None:
        self.graph = RankGraph(opaque=tape.opaque, has_shaping=tape.has_shaping, groups=set(log.groups))
        self.stands_for: dict[int, Operator | TapedPass] = {}
        """The operator of each message, and the pass of each loss."""
        self._tape, self._log, self._names = tape, log, names
        self._nodes: dict[int, frozenset[int]] = defaultdict(frozenset)
        self._weights: dict[int, tuple[str, ...]] = defaultdict(tuple)
        self._sizes: dict[int, int] = {}
        self._looked_up: set[str] = set()
        self._widths: dict[str, tuple[int, ...]] = {}  # the last dimension of each activation with heads
        self._marked: set[CustomFunction] = set()
        self._has_messages = {function for each, function in tape.opened_from.items() if envelope_of(each)}
        for value, leaf in tape.leaves.items():
            self._weights[value.memory] = tuple(names[each.weight] for each in leaf.shards if each.weight in names)
        for operator in tape.operators:
            self._follow(operator)

    def add_loss(self, taped: TapedPass, backward: BackwardPass) -> None:
        after = self._behind([taped.tape.loss], meets=True)
        self.stands_for[self._add(LossNode(after=sorted(after), backward=backward))] = taped

    def add_holdings(self, read: Callable[[Leaf], torch.Tensor], others: Iterable[Any]) -> None:
        """Describe the weights that were read, and the layout that those and the `others` declare."""
        weights = list(others)
        for leaf in self._tape.leaves.values():
            shards = [each for each in leaf.shards if each.weight in self._names]
            weights += [shard.weight for shard in shards]
            if torch_internals.is_dtensor(leaf.tensor):
                self.graph.axes.update(dtensors.axes_of(leaf.tensor))
            shards = [each for each in shards if self._names[each.weight] not in self.graph.holdings]
            contents = read(leaf) if shards else None
            for shard in shards:
                assert contents is not None
                name, elements, owner = (
                    self._names[shard.weight],
                    shard.of(contents),
                    self._names.owners.get(shard.weight),
                )
                is_in_norm = owner is not None and "norm" in type(owner.layer).__name__.lower()
                self.graph.holdings[name] = Holding(
                    checksum=digest(elements) if shard.length else 0,
                    shape=tuple(contents.shape if shard.length == contents.numel() else shard.shape),
                    is_uniform=bool((elements == elements[:1]).all()),
                    is_shared_by_heads=is_in_norm and self._widths.get(name) == (shard.length,) == shard.shape,
                    is_looked_up=name in self._looked_up,
                )
        for weight in filter(torch_internals.is_dtensor, weights):
            self.graph.declared[self._names[weight]] = dtensors.ranks_of(weight)

    def _follow(self, operator: Operator) -> None:
        if envelope := envelope_of(operator):
            self._add_message(operator, envelope)
            return
        with_weights = {value.memory for value in operator.inputs if self._weights[value.memory]}
        meets = len({value.memory for value in operator.inputs}) > 1 or _reads_data(operator)
        weights = tuple(dict.fromkeys(flat(self._weights[memory] for memory in with_weights)))
        if name_of_operator(operator.function) == "embedding":
            self._looked_up.update(weights)
        if meets and operator.outputs and (result := operator.outputs[0]) and len(result.shape) >= 4:
            self._widths |= dict.fromkeys(weights, tuple(result.shape[-1:]))
        after = self._behind(self._sources(operator), meets)
        function = self._tape.opened_from.get(operator)
        if function and function not in self._has_messages and function not in self._marked and operator.inputs:
            self._marked.add(function)
            for kind, ranks in self._log.backward_exchanges.get(function.kind, ()):
                exchange = self._described(Exchange(kind, ranks, place_of_backward(function) or ""), function)
                after = frozenset([self._add(BackwardExchange(after=sorted(after), exchange=exchange))])
        own = {value.memory for value in operator.inputs}
        for value in filter(None, (*operator.outputs, *operator.written)):
            # A view changes nothing for the other views of its memory.
            if value.memory not in own or value in operator.written or not self._weights[value.memory]:
                self._nodes[value.memory] = after
                self._weights[value.memory] = () if meets else weights

    def _sources(self, operator: Operator) -> list[Value]:
        """Return the inputs that a result depends on. A copy over all of a memory does not depend on what was there."""
        for value in filter(None, operator.outputs):
            self._sizes.setdefault(value.memory, math.prod(value.shape))
        target = operator.inputs[0] if operator.inputs else None
        is_copy = target and name_of_operator(operator.function) == "copy"
        is_whole = target and self._sizes.get(target.memory) == math.prod(target.shape)
        return operator.inputs[1:] if is_copy and is_whole else operator.inputs

    def _add_message(self, operator: Operator, envelope: Envelope) -> None:
        exchange = self._described(envelope.exchange, self._tape.opened_from.get(operator))
        fields: dict[str, Any] = {"exchange": exchange, "peer": envelope.peer, "size": envelope.size}
        cuts = self._tape.cuts
        if operator.function is SEND_CALL:
            after = sorted(self._behind(operator.inputs, meets=True))
            index = self._add(
                SentMessage(after=after, lane=envelope.lane, is_continued=operator in cuts.continued, **fields)
            )
        else:
            is_wanted = envelope.contents is None or envelope.is_in_function or operator in cuts.wanted
            index = self._add(ReceivedMessage(after=[], lane=envelope.lane, needs_gradient=is_wanted, **fields))
            assert operator.outputs[0]
            self._nodes[operator.outputs[0].memory] = frozenset([index])
        self.stands_for[index] = operator

    def _described(self, exchange: Exchange, function: CustomFunction | None) -> Exchange:
        if function is None:
            return exchange
        kinds = dict.fromkeys(kind for kind, _ in self._log.backward_exchanges.get(function.kind, ()))
        name = f"{function.kind.__name__}.backward at {place_of_backward(function)}"
        return replace(exchange, function=name, backward=tuple(kinds))

    def _behind(self, values: list[Value], meets: bool) -> frozenset[int]:
        """Return the latest nodes behind these values. If weights meet something here, that is a new layer."""
        nodes = frozenset[int]().union(*(self._nodes[value.memory] for value in values))
        weights = list(dict.fromkeys(flat(self._weights[value.memory] for value in values)))
        return frozenset([self._add(LayerNode(after=sorted(nodes), weights=weights))]) if meets and weights else nodes

    def _add(self, node: Node) -> int:
        self.graph.nodes.append(node)
        return len(self.graph.nodes) - 1


def _reads_data(operator: Operator) -> bool:
    arguments = flat((*operator.args, *operator.kwargs.values()))
    return any(isinstance(x, Constant) or (torch.is_tensor(x) and x.numel() > 1) for x in arguments)
