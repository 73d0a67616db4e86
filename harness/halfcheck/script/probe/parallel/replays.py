"""Replays a rank's part of a step together with the other ranks, one round at a time.

A *round* is a part of the step that exchanges nothing with the rest, as a rule one micro-batch. Within it, each rank
runs its operators in the order in which the script did, and autograd then runs them backwards. Both orders work,
since the real one did and a send never waits.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from halfcheck.errors import NoReference
from halfcheck.record.parallel import RankGraph
from halfcheck.record.passes import BackwardPass
from halfcheck.replay import logits, noise, operators, ranges
from halfcheck.replay.interface import Peaks, Result
from halfcheck.replay.replay import Replay
from halfcheck.replay.totals import Totals
from halfcheck.replay.weights import ReplayWeights, Sink
from halfcheck.script.messages import JointReplay, Round
from halfcheck.script.probe.gathered import GatheredContents
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.parallel.graph import GraphBuilder
from halfcheck.script.probe.parallel.joint_tape import JointTape
from halfcheck.script.probe.parallel.log import ExchangeLog
from halfcheck.script.probe.parallel.messages import RECEIVE_CALL, Mailbox, envelope_of
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.provenance import Leaf
from halfcheck.script.probe.shards import Weight
from halfcheck.script.probe.true_fp32 import in_true_fp32
from halfcheck.tape.recorder import aten
from halfcheck.tape.tape import Operator, Tape, Value, flat, needed, new_value
from halfcheck.tensors import store
from halfcheck.tensors.store import LazyTensor, TensorFile


class JointReplays:
    """Answers the supervisor's questions about one step, which begin with `graph`."""

    def __init__(
        self,
        log: ExchangeLog,
        counted: dict[TapedPass, BackwardPass],
        discarded: Collection[TapedPass],
        weights: Collection[Weight],
        names: WeightNames,
    ) -> None:
        """`counted` has the passes that reach the `weights` of the step's optimizer."""
        self._log, self._counted, self._discarded, self._weights, self._names = log, counted, discarded, weights, names
        self._mailbox = Mailbox()
        self._tapes: dict[bool, JointTape] = {}  # by whether it is shaped
        self._stands_for: dict[int, Operator | TapedPass] = {}
        self._local: dict[Leaf, LazyTensor] = {}

    def graph(self) -> RankGraph:
        tape = self._tape(is_shaped=True)
        if any(taped.continues and taped.continues not in tape.losses for taped in tape.losses):
            raise NoReference("a pipeline hands a gradient from one stage to another on the same rank")
        file = TensorFile()
        for leaf in dict.fromkeys(tape.leaves.values()):
            if isinstance(leaf.contents, GatheredContents):  # a rank that waits for a message cannot help to gather
                self._local[leaf] = file.copy(leaf.contents.load())
        builder = GraphBuilder(tape, self._log, self._names)
        for taped in tape.losses:
            # A stage's loss counts for the stages before it, even if this optimizer holds none of its own weights.
            is_last_stage = not tape.cuts.arrivals.keys().isdisjoint(taped.leaves) and taped not in self._discarded
            if taped in self._counted or is_last_stage:
                backward = self._counted.get(taped) or BackwardPass(taped.source_line, taped.loss, taped.promise)
                builder.add_loss(taped, backward)
        builder.add_holdings(self._read, self._weights)
        self._stands_for = builder.stands_for
        return builder.graph

    def run(self, request: JointReplay) -> Result:
        """Return the sketch of this rank's share in each weight's gradient, and the weighted sum of its losses."""
        totals, loss, is_kinked = Totals(request.noise, request.precision), 0.0, False
        joint = self._tape(request.is_shaped)
        read = partial(self._read_shaken, request) if request.shake else self._read

        def add(leaf: Leaf, gradient: torch.Tensor) -> None:
            for shard in (each for each in leaf.shards if each.weight in self._weights):
                elements, start = shard.laid_out(shard.of(gradient).real.float())
                totals.add_sketch(self._names[shard.weight], elements, start, shard.shape.numel())

        with self._together():
            for number, each in enumerate(request.rounds):
                tape, losses = self._tape_of(joint, each, request.factors)
                tape = replace(tape, confirmed=tape.confirmed and not request.shake)
                values: dict[Value, float] = {}
                # The ranks round alike, as they really do wherever they compute the same.
                rounding = noise.Rounding(request.noise.named(number), request.precision) if request.noise else None
                weights = self._replay_weights(joint, tape, read, add)
                Replay(logits.in_chunks(tape), weights, rounding, partial(_note, losses, values)).backward(1.0)
                self._mailbox.flush()
                is_kinked |= any(operators.is_kinked(call.function, tape.confirmed) for call in tape.operators)
                for value, (taped, factor) in losses.items():
                    loss += factor * values[value]
                    if not (request.shake or taped in joint.mixed):
                        taped.note_replayed_loss(values[value], is_exact=request.noise is None)
        return Result(totals.over(), loss, {}, set(), set(), kinked=is_kinked, rerouted=False, sketched=True)

    def peaks(self, request: JointReplay) -> Peaks:
        joint, found = self._tape(request.is_shaped), []

        def weights(tape: Tape, sink: Sink) -> ReplayWeights:
            return self._replay_weights(joint, tape, self._read, lambda leaf, gradient: sink(str(id(leaf)), gradient))

        with self._together():
            for each in request.rounds:
                tape, _ = self._tape_of(joint, each, request.factors)
                found.append(ranges.peaks([tape], partial(weights, tape)))
                self._mailbox.flush()
        return Peaks(max((each.forward for each in found), default=0), sum(each.backward for each in found))

    def unfaithful(self) -> list[str]:
        return [taped.source_line for taped in self._log.passes if not taped.is_faithful]

    @contextmanager
    def _together(self) -> Iterator[None]:
        """With one thread, autograd runs a graph in just the reverse of the order in which it was made."""
        self._mailbox.open()
        with (
            in_true_fp32(max(self._log.passes, key=lambda taped: taped.calls_script)),
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield

    def _tape(self, is_shaped: bool) -> JointTape:
        if is_shaped not in self._tapes:
            self._tapes[is_shaped] = JointTape(self._log, is_shaped)
        return self._tapes[is_shaped]

    def _tape_of(
        self, joint: JointTape, part: Round, factors: dict[int, float]
    ) -> tuple[Tape, dict[Value, tuple[TapedPass, float]]]:
        """Return a tape whose loss is the weighted sum of a round's, and each of those with its pass and its factor."""
        routes = {self._stands_for[index]: route for index, route in part.routes.items()}
        taped_operators, tokens = [], []
        for operator in joint.operators:
            if envelope := envelope_of(operator):
                if operator in routes:
                    peer, tag = routes[operator]
                    envelope = replace(envelope, mailbox=self._mailbox, peer=peer, tag=tag)
                    tokens.append(operator.outputs[-1])
                inputs = [] if operator.function is RECEIVE_CALL else operator.inputs
                operator = replace(operator, args=(envelope, *inputs), inputs=inputs)
            taped_operators.append(operator)

        def computed(function: object, *args: object) -> Value:
            inputs = [x for x in flat(args) if isinstance(x, Value)]
            taped_operators.append(Operator(function, args, {}, inputs, [result := new_value(torch.float64)], True))
            return result

        losses = {}
        for index in part.losses:
            taped = self._stands_for[index]
            assert isinstance(taped, TapedPass)
            losses[computed(aten.sum.default, taped.tape.loss)] = taped, factors[index]
        summands = [computed(aten.mul.Tensor, value, factor) for value, (_, factor) in losses.items()]
        total = computed(aten.clone.default, torch.zeros(()))
        for summand in (*summands, *tokens):
            total = computed(aten.add.Tensor, total, summand)
        behind = needed(taped_operators, [total])
        read = dict.fromkeys(flat(operator.inputs for operator in behind))
        names = {value: str(number) for number, value in enumerate(read) if value in joint.leaves}
        like = self._log.passes[-1].tape
        return replace(like, operators=behind, weights=names, loss=total, hooks=joint.hooks, is_joint=True), losses

    def _replay_weights(
        self,
        joint: JointTape,
        tape: Tape,
        read: Callable[[Leaf], torch.Tensor],
        add: Callable[[Leaf, torch.Tensor], None],
    ) -> ReplayWeights:
        leaves = {name: joint.leaves[value] for value, name in tape.weights.items()}
        wanted = {name for name, leaf in leaves.items() if not leaf.weights.isdisjoint(self._weights)}
        recipes = {name: partial(read, leaf) for name, leaf in leaves.items()}
        return ReplayWeights(recipes, wanted, lambda name, gradient: add(leaves[name], gradient))

    def _read(self, leaf: Leaf) -> torch.Tensor:
        return store.load(self._local[leaf]) if leaf in self._local else leaf.contents.load()

    def _read_shaken(self, request: JointReplay, leaf: Leaf) -> torch.Tensor:
        return request.shake.of_contents(self._read(leaf), leaf, self._names)


def _note(wanted: Collection[Value], values: dict[Value, float], _: Operator, value: Value, x: torch.Tensor) -> None:
    if value in wanted:
        values[value] = x.item()
