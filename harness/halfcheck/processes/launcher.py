"""Runs a callable on all ranks, and either streams its messages to the end or raises `RunFailed`."""

import os
import socket
import tempfile
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import chdir
from multiprocessing.connection import wait
from typing import Any

import torch
import torch.distributed as dist

from halfcheck.processes import devices, rank
from halfcheck.processes.blame import RunFailed, RunLog
from halfcheck.processes.host import Host, LocalHost
from halfcheck.processes.messages import Printed, RankContext, RankEvent, RankPosition, RunRequest, Sent
from halfcheck.processes.template import TemplateLost
from halfcheck.processes.templates import Call

Messages = Generator[tuple[int, Any], None, None]
LOOPBACK = "127.0.0.1"
ANSWER_WAIT = 2.0  # seconds for ranks to say where they are, and for news of a death to arrive


def open_store(address: str) -> dist.TCPStore:
    """Open a store on a free port of this address alone. Left to itself, it would listen on every interface."""
    listener = listen(address)
    port = listener.getsockname()[1]
    own = {"master_listen_fd": listener.detach(), "use_libuv": torch.__version__ >= "2.8"}  # older libuv takes none
    return dist.TCPStore(address, port, is_master=True, wait_for_workers=False, **own)  # type: ignore[arg-type]


def listen(address: str) -> socket.socket:
    return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


class Launcher:
    def __init__(
        self, local: LocalHost, world_size: int, remote: list[Host], gpus: list[str], address: str = LOOPBACK
    ) -> None:
        self.local = local
        self._hosts: list[Host] = [local, *remote]
        self._world_size = world_size
        self._gpus = gpus
        self._address = address

    def warm(self, calls: dict[str, Call], doing: str, meanwhile: Call = lambda: None) -> dict[str, Any]:
        return self.local.templates.warm(calls, doing, meanwhile)

    def prepare(self, key: str, call: Call, doing: str) -> None:
        """Run a call in the template of every host, outside any case's time limit."""
        try:
            for host in self._hosts:
                if isinstance(result := host.call(key, call, doing), Exception):
                    raise result
        except TemplateLost as error:
            raise RunFailed("died", [], str(error)) from None

    def run(
        self,
        key: str,
        work: Callable[[RankContext], None],
        timeout: float,
        ranks: int | None = None,
        is_caught_up: Callable[[], bool] = lambda: True,
    ) -> Messages:
        """Run on all ranks, or on the first `ranks`. Only time spent waiting for them counts towards `timeout`.

        After a rank has failed, the others get a moment to send what it had sent, until `is_caught_up` holds.
        """
        ranks = ranks or self._world_size
        log = RunLog(ranks)
        with devices.gpu_lock(self._gpus):
            store = open_store(self._address)
            try:
                for host in self._hosts:
                    host.start(key, RunRequest(work, ranks, (self._address, store.port), timeout))
                yield from self._listen(log, timeout, lambda: log.broken or log.complete)
                if log.complete:
                    return
                if log.broken:
                    yield from self._listen(log, ANSWER_WAIT, is_caught_up)
                for host in self._hosts:
                    host.locate(force=False)
                yield from self._listen(log, ANSWER_WAIT, lambda: log.all_answered)
                if not (log.broken or log.all_answered):
                    for host in self._hosts:
                        host.locate(force=True)
                    for event in self._events(ANSWER_WAIT, lambda: False):
                        if isinstance(event, Printed):
                            log.note(event)
            except TemplateLost as error:
                raise RunFailed("died", [], str(error)) from None
            finally:
                for host in self._hosts:
                    for event in host.stop():
                        log.note(event)
                del store
        raise log.failure(timeout)

    def _listen(self, log: RunLog, seconds: float, over: Callable[[], bool]) -> Messages:
        for event in self._events(seconds, over):
            log.note(event)
            if isinstance(event, Sent):
                yield event.rank, event.value

    def _events(self, seconds: float, over: Callable[[], bool]) -> Iterator[RankEvent]:
        while seconds > 0 and not over():
            start = time.monotonic()
            ready = wait([each for host in self._hosts for each in host.waitables()], min(seconds, 1))
            events = [event for host in self._hosts for event in host.poll(ready)]
            seconds -= time.monotonic() - start
            yield from events

    def close(self) -> None:
        self.local.close()


class InProcess:
    """A launcher that runs one rank in this process, for a debugger. Nothing is isolated, and nothing times out."""

    def __init__(self, device: str) -> None:
        self._device = device
        own = devices.environment(device, [])
        self._before = {key: os.environ.get(key) for key in own}
        os.environ.update(own)

    def warm(self, calls: dict[str, Call], doing: str, meanwhile: Call = lambda: None) -> dict[str, Any]:
        return {key: call() for key, call in calls.items()}

    def prepare(self, key: str, call: Call, doing: str) -> None:
        call()

    def run(
        self,
        key: str,
        work: Callable[[RankContext], None],
        timeout: float,
        ranks: int | None = None,
        is_caught_up: Callable[[], bool] = lambda: True,
    ) -> Messages:
        store = open_store(LOOPBACK)
        sent: list[Any] = []
        failure = None
        try:
            with tempfile.TemporaryDirectory(prefix="halfcheck-") as folder, chdir("."):
                request = RunRequest(work, 1, (LOOPBACK, store.port), timeout)
                rank.work(request, RankPosition(0, 0, 1), self._device, folder, sent.append)
        except (Exception, SystemExit) as error:
            failure = RunFailed("raised", [0], f"rank 0 raised {type(error).__name__}: {error}", traceback.format_exc())
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
        yield from ((0, value) for value in sent)
        if failure:
            raise failure

    def close(self) -> None:
        for key, value in self._before.items():
            if value is None:
                os.environ.pop(key, None)
            else:
                os.environ[key] = value
