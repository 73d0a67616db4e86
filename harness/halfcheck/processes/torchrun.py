"""Under torchrun, rank 0 leads the whole session. The others only run their rank of each case for it.

So there is one judge, one report and one exit code, and a death on any machine reaches the leader
over its link to that rank's supervisor.
"""

import os
import secrets
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any

import torch.distributed as dist

from halfcheck.errors import BadInput
from halfcheck.processes.host import LocalHost
from halfcheck.processes.launcher import LOOPBACK, listen
from halfcheck.processes.messages import Exited, Printed, RankEvent, RankPosition, RunRequest
from halfcheck.processes.system import EXIT_WAIT
from halfcheck.processes.template import TemplateLost
from halfcheck.processes.templates import CALL_TIMEOUT, Call

JOIN_WAIT = 300.0  # seconds for every rank's halfcheck to start
TOKEN_BYTES = 32


def position() -> RankPosition | None:
    """Return this process's place, if torchrun started it."""
    if not dist.is_torchelastic_launched():
        return None
    rank, local, size, node = (int(os.environ[key]) for key in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"))
    return RankPosition(rank, local, size, node)


def join(rank: int, world_size: int, seconds: float = JOIN_WAIT) -> dict[int, Connection]:
    """Link the leader with every other rank. Return this process's links, by the rank at their far end."""
    other = 1 if rank == 0 else 0  # the rank that is being waited for
    links = {}
    try:
        agent_store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=seconds)))
        store = dist.PrefixStore(f"halfcheck/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", agent_store)
        if rank != 0:
            return {0: _connect(store, rank, seconds)}
        for other in range(1, world_size):
            links[other] = _accept(store, other, seconds)
    except (OSError, RuntimeError) as error:
        raise BadInput(
            f"rank {rank} could not reach rank {other} within {seconds:g} s. See that it runs halfcheck too, and that "
            f"no firewall is in between ({str(error).partition(os.linesep)[0]})"
        ) from None
    return links


def own_address(links: Iterable[Connection]) -> str:
    """Return the address at which the ranks at the far end of these links can all reach this process."""
    for link in links:
        with socket.socket(fileno=os.dup(link.fileno())) as end:
            if (address := end.getsockname()[0]) != LOOPBACK:
                return address
    return LOOPBACK


def _accept(store: dist.Store, rank: int, seconds: float) -> Connection:
    """Listen for one rank, on the one address that faces it."""
    address, token = _own_address_towards(store.get(f"{rank}/from").decode()), secrets.token_bytes(TOKEN_BYTES)
    with listen(address) as server:
        server.settimeout(seconds)
        store.set(f"{rank}/to", f"{address} {server.getsockname()[1]} {token.hex()}")
        while True:
            link, _ = server.accept()
            link.settimeout(EXIT_WAIT)
            with link, suppress(OSError):
                if secrets.compare_digest(link.recv(TOKEN_BYTES, socket.MSG_WAITALL), token):  # else it is no rank
                    return _connection(link)


def _connect(store: dist.Store, rank: int, seconds: float) -> Connection:
    beside_the_leader = os.environ["GROUP_RANK"] == "0"
    store.set(f"{rank}/from", LOOPBACK if beside_the_leader else _own_address_towards(os.environ["MASTER_ADDR"]))
    address, port, token = store.get(f"{rank}/to").decode().split()
    link = socket.create_connection((address, int(port)), seconds)
    link.sendall(bytes.fromhex(token))
    return _connection(link)


def _own_address_towards(host: str) -> str:
    """Ask the routing table which address of this machine faces a host. Connecting over UDP sends nothing."""
    for family, kind, _, _, address in sorted(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)):  # IPv4 first
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0]
    raise OSError(f"there is no route to {host}")


def _connection(link: socket.socket) -> Connection:
    link.setblocking(True)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return Connection(link.detach())


def agree(rank: int, links: dict[int, Connection], facts: Any, compare: Callable[[int, Any], str | None]) -> None:
    """Stop every rank with the leader's complaint if `compare` has one about any rank's facts."""
    other = 0  # the rank that is being talked to
    try:
        if rank == 0:
            complaints = []
            for other, link in links.items():
                complaints.append(compare(other, _receive(link, CALL_TIMEOUT)))
            complaint = "\n".join(dict.fromkeys(filter(None, complaints)))
            for other in links:
                links[other].send(complaint)
        else:
            links[0].send(facts)
            complaint = _receive(links[0], CALL_TIMEOUT)
    except (EOFError, OSError):
        complaint = f"rank {other} stopped before the work began; its own output says why"
    if complaint:
        raise BadInput(complaint)


def difference(ours: dict[str, Any], rank: int, theirs: dict[str, Any]) -> str | None:
    """Return a complaint about the first fact that the leader and this rank both have, and differ in."""
    for key in sorted(ours.keys() & theirs.keys()):
        if ours[key] != theirs[key]:
            return (
                f"the ranks differ in {key}: rank 0 has {ours[key]}, rank {rank} has {theirs[key]}. Make them the same"
            )
    return None


def _receive(link: Connection, timeout: float) -> Any:
    if not link.poll(timeout):
        raise TimeoutError
    return link.recv()


class RemoteHost:
    """The leader's handle on another rank's supervisor."""

    def __init__(self, rank: int, link: Connection) -> None:
        self._rank = rank
        self._link = link

    def call(self, key: str, call: Call, doing: str) -> Any:
        return self._ask("call", (key, call, doing), CALL_TIMEOUT)

    def start(self, key: str, request: RunRequest) -> None:
        self._ask("start", (key, request), CALL_TIMEOUT)

    def waitables(self) -> list[Any]:
        return [] if self._link.closed else [self._link]

    def poll(self, ready: list[Any]) -> list[RankEvent]:
        try:
            return self._link.recv()[1] if self._link in ready else []
        except (EOFError, OSError):
            self._link.close()
            return [Exited(self._rank, "lost its supervisor")]

    def locate(self, force: bool) -> None:
        with suppress(OSError):
            self._link.send(("locate", (force,)))

    def stop(self) -> list[RankEvent]:
        late: list[RankEvent] = []
        with suppress(TemplateLost):
            last = self._ask("stop", (), 2 * EXIT_WAIT, late)
            late += last
        return [event for event in late if isinstance(event, Printed)]

    def _ask(self, method: str, arguments: Any, timeout: float, late: list[RankEvent] | None = None) -> Any:
        try:
            self._link.send((method, arguments))
            while (reply := _receive(self._link, timeout))[0] == "events":
                if late is not None:
                    late += reply[1]
        except (EOFError, OSError):
            self._link.close()
            raise TemplateLost(f"rank {self._rank} lost its supervisor") from None
        if isinstance(reply[1], TemplateLost):
            raise TemplateLost(f"on rank {self._rank}, {reply[1]}")
        return reply[1]


def follow(link: Connection, host: LocalHost) -> int | None:
    """Serve the leader's requests. Return its exit code, or None if it vanished."""
    try:
        while True:
            ready = wait([link, *host.waitables()], 1)
            if events := host.poll(ready):
                link.send(("events", events))
            if link not in ready:
                continue
            method, arguments = link.recv()
            if method == "exit":
                return arguments
            try:
                result = getattr(host, method)(*arguments)
            except TemplateLost as error:
                result = error
            if method != "locate":
                link.send(("result", result))
    except (EOFError, OSError):
        return None


def dismiss(links: dict[int, Connection], code: int) -> None:
    """Tell the followers to exit with this code."""
    for link in links.values():
        with suppress(OSError):
            link.send(("exit", code))
