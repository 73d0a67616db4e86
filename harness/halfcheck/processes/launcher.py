"""Runs a callable on all ranks, and either streams its messages to the end or raises `RunFailed`."""

import itertools
import os
import socket
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Generator, Iterator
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
Work = Callable[[RankContext], None]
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


class Launch:
    """The ranks of one run, from their start until they are stopped."""

    def __init__(self, hosts: list[Host], address: str) -> None:
        self._hosts = hosts
        self._address = address
        self._store: dist.TCPStore | None = None

    def start(self, key: str, work: Work, timeout: float, ranks: int) -> None:
        self._store = open_store(self._address)
        for host in self._hosts:
            host.start(key, RunRequest(work, ranks, (self._address, self._store.port), timeout))

    def locate(self, log: RunLog, is_caught_up: Callable[[], bool]) -> Messages:
        """Note in the log where each rank of a failed run is, and yield what they still send."""
        if log.broken:
            yield from self.listen(log, ANSWER_WAIT, is_caught_up)
        for host in self._hosts:
            host.locate(force=False)
        yield from self.listen(log, ANSWER_WAIT, lambda: log.all_answered)
        if not (log.broken or log.all_answered):
            for host in self._hosts:
                host.locate(force=True)
            for event in self._events(ANSWER_WAIT, lambda: False):
                if isinstance(event, Printed):
                    log.note(event)

    def stop(self) -> list[RankEvent]:
        """End the ranks, and return their last output."""
        events = [event for host in self._hosts for event in host.stop()]
        self._store = None
        return events

    def listen(self, log: RunLog, seconds: float, over: Callable[[], bool]) -> Messages:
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


class Launcher:
    def __init__(
        self, local: LocalHost, world_size: int, remote: list[Host], gpus: list[str], address: str = LOOPBACK
    ) -> None:
        self.local = local
        self._hosts: list[Host] = [local, *remote]
        self._world_size = world_size
        self._gpus = gpus
        self._address = address
        self._ahead: dict[str, tuple[LocalHost, Launch]] = {}
        self._numbers = itertools.count()

    def warm(self, calls: dict[str, Call], doing: str, meanwhile: Call = lambda: None) -> dict[str, Any]:
        return self.local.templates.warm(calls, doing, meanwhile)

    def ask(self, key: str, call: Call) -> Any:
        """Return what a call gives in this machine's template."""
        if isinstance(result := self.local.call(key, call, "asking"), Exception):
            raise result
        return result

    def prepare(self, key: str, call: Call, doing: str) -> None:
        """Run a call in the template of every host, outside any case's time limit."""
        try:
            for host in self._hosts:
                if isinstance(result := host.call(key, call, doing), Exception):
                    raise result
        except TemplateLost as error:
            raise RunFailed("died", [], str(error)) from None

    def start_ahead(self, name: str, key: str, work: Work, timeout: float) -> None:
        """Start ranks on this machine's CPU, for a later `run` of this name. Their messages wait until then."""
        host = self.local.beside(next(self._numbers))
        launch = Launch([host], self._address)
        self._ahead[name] = host, launch
        launch.start(key, work, timeout, self._world_size)

    def is_ahead(self, name: str) -> bool:
        return name in self._ahead

    def keep_ahead(self, names: Collection[str]) -> None:
        """Stop the ranks that were started ahead under any other name."""
        for name in [name for name in self._ahead if name not in names]:
            _, launch = self._ahead.pop(name)
            launch.stop()

    def run(
        self,
        key: str,
        work: Work,
        timeout: float,
        ranks: int | None = None,
        is_caught_up: Callable[[], bool] = lambda: True,
        name: str = "",
    ) -> Messages:
        """Run on all ranks, or on the first `ranks`. Only time spent waiting for them counts towards `timeout`.

        After a rank has failed, the others get a moment to send what it had sent, until `is_caught_up` holds.
        """
        ranks = ranks or self._world_size
        log = RunLog(ranks)
        self.keep_ahead([each for each, (host, _) in self._ahead.items() if host.has_template])
        _, started = self._ahead.pop(name, (None, None))
        launch = started or Launch(self._hosts, self._address)
        with devices.gpu_lock(self._gpus):
            try:
                if not started:
                    launch.start(key, work, timeout, ranks)
                yield from launch.listen(log, timeout, lambda: log.broken or log.complete)
                if log.complete:
                    return
                yield from launch.locate(log, is_caught_up)
            except TemplateLost as error:
                raise RunFailed("died", [], str(error)) from None
            finally:
                for event in launch.stop():
                    log.note(event)
        raise log.failure(timeout)

    def close(self) -> None:
        self.keep_ahead(())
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

    def ask(self, key: str, call: Call) -> Any:
        return call()

    def prepare(self, key: str, call: Call, doing: str) -> None:
        call()

    def run(
        self,
        key: str,
        work: Work,
        timeout: float,
        ranks: int | None = None,
        is_caught_up: Callable[[], bool] = lambda: True,
        name: str = "",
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
