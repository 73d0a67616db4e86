"""The two operators through which a replay talks to other ranks, and the mailbox that carries their tensors."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from halfcheck import torch_internals
from halfcheck.errors import NoReference
from halfcheck.record.parallel import Exchange
from halfcheck.replay import operators
from halfcheck.tape.functions import CustomFunction
from halfcheck.tape.tape import Operator
from halfcheck.tensors import store
from halfcheck.tensors.store import LazyTensor

PATIENCE = timedelta(days=1)  # the supervisor has the real time limit, and ends all ranks


class Mailbox:
    """Carries tensors over a process group of its own. A send never waits, so any valid order of them works."""

    def __init__(self) -> None:
        self._own: dict[int, torch.Tensor] = {}
        self._under_way: list[tuple[Any, torch.Tensor]] = []

    def open(self) -> None:
        """Set up the process group. All ranks have to call this together."""
        _group()

    def post(self, tensor: torch.Tensor, peer: int, tag: int) -> None:
        with torch_internals.disable_dispatch_modes():
            if peer == dist.get_rank():
                self._own[tag] = tensor.detach().clone()
            elif tensor.numel():
                copy = tensor.detach().to("cpu", copy=True).contiguous()
                self._under_way.append((dist.isend(copy, peer, _group(), tag), copy))

    def fetch(self, like: "Envelope", peer: int, tag: int) -> torch.Tensor:
        if peer == dist.get_rank():
            return self._own.pop(tag)
        with torch_internals.disable_dispatch_modes():
            tensor = torch.empty(like.size, dtype=torch.promote_types(like.dtype, torch.float32), device="cpu")
            if like.size:
                dist.recv(tensor, peer, _group(), tag)
            return tensor.to(like.device)

    def flush(self) -> None:
        """Wait until the other ranks have fetched all that was posted."""
        while self._under_way:
            work, _ = self._under_way.pop()
            work.wait()


@cache
def _group() -> Any:
    return dist.new_group(backend="gloo", timeout=PATIENCE)


@dataclass(frozen=True, eq=False)
class Envelope:
    """One end of a message, which is a flat tensor."""

    exchange: Exchange
    peer: int | None
    size: int
    dtype: torch.dtype
    device: torch.device
    lane: int = 0
    contents: LazyTensor | None = None
    """What a receive really got. It stands in for a tensor that its sender has not computed from any weight."""
    is_in_function: bool = False
    mailbox: Mailbox | None = None
    """Only an envelope that the supervisor has matched with its other end has one."""
    tag: int = 0
    """The tensor travels under twice this number, and its gradient under the next."""


class Send(torch.autograd.Function):
    """Returns a zero, which has to be added to the loss, so that the backward pass comes by to fetch the gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, envelope: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.envelope = envelope
        envelope.mailbox.post(tensor, envelope.peer, 2 * envelope.tag)
        return anchor.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        envelope = ctx.envelope
        return None, None, envelope.mailbox.fetch(envelope, envelope.peer, 2 * envelope.tag + 1)


class Receive(torch.autograd.Function):
    """Returns the tensor and such a zero, since the sender waits for a gradient even if the tensor gets none."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, envelope: Any) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.envelope = envelope
        return envelope.mailbox.fetch(envelope, envelope.peer, 2 * envelope.tag), anchor.new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor, _: torch.Tensor) -> Any:
        ctx.envelope.mailbox.post(gradient, ctx.envelope.peer, 2 * ctx.envelope.tag + 1)
        return None, None


def _send(envelope: Envelope, tensor: torch.Tensor) -> torch.Tensor:
    if envelope.mailbox is None:
        raise NoReference(f"the {envelope.exchange.kind} at {envelope.exchange.place} needs the other ranks")
    return Send.apply(_anchor(envelope), envelope, tensor)


def _receive(envelope: Envelope, *_: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if envelope.mailbox:
        return Receive.apply(_anchor(envelope), envelope)
    if envelope.contents is None:
        raise NoReference(f"the {envelope.exchange.kind} at {envelope.exchange.place} needs the other ranks")
    contents = store.load(envelope.contents).to(torch.promote_types(envelope.dtype, torch.float32), copy=True)
    return contents, contents.new_zeros(())


def _anchor(envelope: Envelope) -> torch.Tensor:
    return torch.zeros((), device=envelope.device, requires_grad=True)


SEND_CALL, RECEIVE_CALL = CustomFunction(Send, {}), CustomFunction(Receive, {})
operators.register_equivalent(Send, _send, rounds=False, rounds_gradient=False)
operators.register_equivalent(Receive, _receive, rounds=False, rounds_gradient=False)


def envelope_of(operator: Operator) -> Envelope | None:
    """Return the envelope of a send or a receive, and None for any other operator."""
    is_message = operator.function is SEND_CALL or operator.function is RECEIVE_CALL
    return operator.args[0] if is_message else None
