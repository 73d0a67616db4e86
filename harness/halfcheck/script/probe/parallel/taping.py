"""Puts a script's collectives on its tape, as messages and as the operators that cut up and combine those."""

import sys
import traceback
import weakref
from collections import Counter
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from halfcheck import torch_internals
from halfcheck.record.parallel import SEND, Exchange, Group
from halfcheck.script.probe import callers
from halfcheck.script.probe.dataflow import is_plain
from halfcheck.script.probe.parallel.collectives import RECEIVE, Collective, TensorPart, Transfer
from halfcheck.script.probe.parallel.log import ExchangeLog
from halfcheck.script.probe.parallel.messages import RECEIVE_CALL, SEND_CALL, Envelope
from halfcheck.script.probe.parallel.tape_access import TapeAccess
from halfcheck.tape.recorder import aten
from halfcheck.tape.tape import Operator, Value, flat, new_value
from halfcheck.tensors.values import digest

COMBINING = {"sum": aten.add.Tensor, "avg": aten.add.Tensor, "max": aten.maximum.default, "min": aten.minimum.default}


class Awaited(NamedTuple):
    """A buffer into which a receive has been started."""

    buffer: weakref.ref[torch.Tensor]
    peer: int | None
    place: str


class ExchangeTaper:
    """Is handed each collective that the recorder sees."""

    def __init__(self, recorder: TapeAccess) -> None:
        self.log = ExchangeLog({}, set())
        self.counts: Counter[Group] = Counter()
        self._awaited: weakref.WeakKeyDictionary[Any, list[Awaited]] = weakref.WeakKeyDictionary()  # by storage
        self._unread: weakref.WeakSet[Any] = weakref.WeakSet()  # the storages of collectives' results
        self._recorder = recorder

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], is_paused: bool) -> Any:
        """Call a collective, and tape it if it may be a part of a forward pass."""
        call = Collective.of(func, args, kwargs)
        if call is None:
            return self._passed_on(args, func(*args, **kwargs), is_paused)
        exchange = self._count(call)
        if is_paused or not all(is_plain(x) and x.is_floating_point() and not x.is_sparse for x in call.tensors):
            return func(*args, **kwargs)
        if call.kind == RECEIVE:
            self._await(call)
            return func(*args, **kwargs)
        for tensor in call.tensors:
            self.land(tensor)
        if not self._is_in_forward_pass(call):
            return func(*args, **kwargs)
        exchange = replace(exchange, place=callers.source_line())
        if call.kind == SEND:
            self._tape_send(call, exchange)
            return func(*args, **kwargs)
        # Any other call may already be writing to its input when it returns.
        result = func(*args, **kwargs) if call.is_functional else None
        for lane, transfer in enumerate(call.transfers(result)):
            self._tape_transfer(call, transfer, exchange, lane)
        return result if call.is_functional else func(*args, **kwargs)

    def is_backends(self, func: Any, tensors: list[torch.Tensor]) -> bool:
        """Note an operator that is about to run. Tell whether it is how gloo fills a result as the script waits."""
        if not (self._awaited or self._unread) or func.is_view:
            return False
        dense = [x for x in tensors if x.layout == torch.strided]
        copies_constant = func is aten.copy_.default and len(dense) == 2 and not self._recorder.is_taped(dense[1])
        if copies_constant and dense[0].untyped_storage() in self._unread:
            return True
        for tensor in dense:
            self._unread.discard(tensor.untyped_storage())
            self.land(tensor)
        return False

    def land(self, tensor: torch.Tensor) -> None:
        """Tape the receives into this tensor's memory. The script is about to read it, so they have ended."""
        if not (self._awaited and is_plain(tensor) and tensor.layout == torch.strided):
            return
        for reference, peer, place in self._awaited.pop(tensor.untyped_storage(), ()):
            if (buffer := reference()) is None:
                continue
            with torch_internals.disable_dispatch_modes():
                exchange = Exchange(SEND, _pair(peer), place, checksum=digest(buffer))
                envelope = self._envelope(exchange, peer, buffer.numel(), buffer)
                envelope = replace(envelope, contents=self._recorder.copy_of(buffer.detach().reshape(-1)))
                self._deliver(self._receive(envelope, []), buffer, is_new=True)
            self.log.has_received = True

    def note_leaf(self, value: Value, earlier: Value | None) -> None:
        if earlier and self.log.has_received:
            self.log.sources[value] = earlier
            self.log.keep([earlier])

    def _count(self, call: Collective) -> Exchange:
        """Number each collective, taped or not, since all ranks of a group make the same ones in the same order."""
        is_collective = call.kind not in (SEND, RECEIVE)
        ranks = call.ranks if is_collective else _pair(call.peer)
        counter = ranks if is_collective else ()
        self.counts[counter] += 1
        if is_collective:
            self.log.groups.add(ranks)
        if self._recorder.scope.in_backward and len(call.ranks) > 1 and (function := _running_backward_function()):
            self.log.backward_exchanges.setdefault(function, {})[call.kind, ranks] = None
        return Exchange(call.kind, ranks, "", self.counts[counter])

    def _passed_on(self, args: Any, result: Any, is_paused: bool) -> Any:
        """A wait may return another tensor for the same values."""
        source, returned = args[0], torch_internals.unwrapped(result)
        if not is_paused and torch.is_tensor(returned) and returned is not source and self._recorder.is_taped(source):
            self._recorder.assign(returned, self._recorder.value_of(source))
        return result

    def _is_in_forward_pass(self, call: Collective) -> bool:
        recorder, scope = self._recorder, self._recorder.scope
        if call.reduction not in (None, *COMBINING):
            return False
        if scope.in_function_body and not scope.in_framework_function:
            return True  # this rank may add only zeros to what the others have computed
        is_recorded = torch.is_grad_enabled() or scope.in_custom_function
        if not any(recorder.is_taped(x) or (x.requires_grad and is_recorded) for x in call.tensors):
            return False
        if scope.in_function_body or call.kind == SEND:
            return True
        if call.is_functional:
            return is_recorded
        # To autograd, a bare all-reduce is the identity, which some layers rely on. One of a scalar is there for the
        # log, and one of a weight averages the model.
        is_activation = all(x.numel() > 1 and not recorder.is_weight(x) for x in call.tensors)
        return call.kind == "all-reduce" and is_activation

    def _await(self, call: Collective) -> None:
        for buffer in (x for x in call.tensors if x.numel() and not self._recorder.is_weight(x)):
            awaited = Awaited(weakref.ref(torch_internals.base_if_whole(buffer)), call.peer, callers.source_line())
            self._awaited.setdefault(buffer.untyped_storage(), []).append(awaited)

    def _tape_send(self, call: Collective, exchange: Exchange) -> None:
        for tensor in call.tensors:
            sent = replace(exchange, checksum=digest(tensor))
            envelope = self._envelope(sent, call.peer, tensor.numel(), tensor)
            self._send(envelope, self._flattened(tensor))
            self.log.has_sent = True

    def _tape_transfer(self, call: Collective, transfer: Transfer, exchange: Exchange, lane: int) -> None:
        is_bare = not (call.is_functional or self._recorder.scope.in_function_body)
        parts = list(transfer.sends.values())
        if call.kind == "all-gather":
            exchange = replace(exchange, checksum=digest(parts[0].tensor))
        flattened = {part.tensor: self._flattened(part.tensor, is_bare) for part in dict.fromkeys(parts)}
        pieces = {peer: self._piece(flattened[part.tensor], part) for peer, part in transfer.sends.items()}
        is_alone = len(call.ranks) == 1
        tokens = [
            self._send(self._envelope(exchange, peer, part.length, part.tensor, lane), pieces[peer])
            for peer, part in transfer.sends.items()
            if not is_alone
        ]
        for target, lengths in transfer.receives:
            envelopes = (self._envelope(exchange, peer, length, target, lane) for peer, length in lengths.items())
            received = list(pieces.values()) if is_alone else [self._receive(each, tokens[:1]) for each in envelopes]
            self._unread.add(target.untyped_storage())
            is_new = all(target is not part.tensor for part in parts)
            self._deliver(self._combined(received, call.reduction), target, is_new, is_bare)

    def _envelope(self, exchange: Exchange, peer: int | None, size: int, like: torch.Tensor, lane: int = 0) -> Envelope:
        is_in_function = self._recorder.scope.in_function_body
        return Envelope(exchange, peer, size, like.dtype, like.device, lane, is_in_function=is_in_function)

    def _flattened(self, tensor: torch.Tensor, past_detach: bool = False) -> Value:
        value = self._recorder.value_or_constant(tensor, past_detach)
        return self._view(value, (tensor.numel(),))

    def _piece(self, flattened: Value, part: TensorPart) -> Value:
        piece = replace(flattened, shape=(part.length,))
        self._append(aten.slice.Tensor, (flattened, 0, part.start, part.start + part.length), [piece])
        return piece

    def _view(self, value: Value, shape: tuple[int, ...]) -> Value:
        view = replace(value, shape=tuple(shape))
        self._append(aten.view.default, (value, list(shape)), [view])
        return view

    def _send(self, envelope: Envelope, value: Value) -> Value:
        token = new_value(torch.float32)
        self._append(SEND_CALL, (envelope, value), [token])
        self.log.keep([token])
        return token

    def _receive(self, envelope: Envelope, tokens: list[Value]) -> Value:
        """The `tokens` of this rank's own sends keep the layers before the collective on the tape of its loss."""
        value = new_value(envelope.dtype, (envelope.size,))
        self._append(RECEIVE_CALL, (envelope, *tokens), [value, new_value(torch.float32)])
        return value

    def _combined(self, received: list[Value], reduction: str | None) -> Value:
        def computed(function: Any, *args: Any) -> Value:
            size = received[0].shape[0] if reduction else sum(each.shape[0] for each in received)
            result = new_value(received[0].dtype, (size,))
            self._append(function, args, [result])
            return result

        if reduction is None or len(received) == 1:
            return computed(aten.cat.default, received)
        total = reduce(lambda one, other: computed(COMBINING[reduction], one, other), received)
        return computed(aten.div.Tensor, total, len(received)) if reduction == "avg" else total

    def _deliver(self, value: Value, target: torch.Tensor, is_new: bool, past_detach: bool = False) -> None:
        """Give a tensor this flat value. If `is_new`, nothing that it held before matters."""
        if is_new and self._recorder.replace_memory(target, value):
            return
        written = self._recorder.writable(target, past_detach)
        self._append(aten.copy_.default, (written, self._view(value, target.shape)), [replace(written)], [written])

    def _append(self, function: Any, args: Any, outputs: list[Any], written: list[Value] | None = None) -> None:
        inputs = [x for x in flat(args) if isinstance(x, Value)]
        operator = Operator(function, tuple(args), {}, inputs, outputs, differentiable=True, written=written or [])
        self._recorder.operators.append(operator)


def _pair(peer: int | None) -> Group:
    return () if peer is None else tuple(sorted({dist.get_rank(), peer}))


def _running_backward_function() -> Any:
    """Return the class of the custom function whose own backward code is running, if any.

    Autograd's present node does not tell, since a framework's hooks and a checkpoint's second run happen there too.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__")
        if module in ("torch.autograd.graph", "torch.utils.checkpoint"):
            return None
        if module == "torch.autograd.function" and (
            function := torch_internals.function_of(frame.f_locals.get("self"))
        ):
            return function
    return None
