"""Starts, watches and stops the ranks that run on this machine."""

import copy
import os
import shutil
import socket
import struct
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any, Protocol

from halfcheck.processes import devices
from halfcheck.processes.messages import Exited, Printed, RankEvent, RankPosition, RunRequest
from halfcheck.processes.rank import STACK_SIGNAL
from halfcheck.processes.system import EXIT_WAIT, kill_group
from halfcheck.processes.template import Template, TemplateLost, describe_exit
from halfcheck.processes.templates import Call, Templates


def rank_threads() -> int:
    """Return the number of threads that each rank computes with."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(threads), 1) if threads.isdigit() else 1


class Host(Protocol):
    """A handle on some of the ranks of a case, which run here or under another supervisor."""

    def call(self, key: str, call: Call, doing: str) -> Any: ...
    def start(self, key: str, request: RunRequest) -> None: ...
    def waitables(self) -> list[Any]: ...
    def poll(self, ready: list[Any]) -> list[RankEvent]: ...
    def locate(self, force: bool) -> None: ...
    def stop(self) -> list[RankEvent]: ...


@dataclass
class Child:
    rank: int
    pid: int
    channel: Connection
    output: int | None

    def receive(self) -> list[RankEvent]:
        try:
            return [self.channel.recv()]
        except (EOFError, OSError):
            self.channel.close()
            return []

    def read_output(self) -> list[RankEvent]:
        if self.output is None:
            return []
        try:
            text = os.read(self.output, 2**20)
        except BlockingIOError:
            return []
        if not text:
            self.close_output()
        return [Printed(self.rank, text.decode(errors="replace"))]

    def close_output(self) -> None:
        if self.output is not None:
            os.close(self.output)
            self.output = None


class LocalHost:
    def __init__(
        self, positions: list[RankPosition], device: str, gpus: list[str], spawn: bool, progress: Callable[[str], None]
    ) -> None:
        self._positions = positions
        self._device = device
        self._gpus = gpus
        self._folder = tempfile.mkdtemp(prefix="halfcheck-")
        self.templates = Templates(spawn, devices.environment(device, gpus) | {"TMPDIR": self._folder}, progress)
        self._template: Template | None = None
        self._children: list[Child] = []
        self._case_folder = f"{self._folder}/case"

    def beside(self, number: int) -> "LocalHost":
        """Return a host for the ranks of another case, which shares this one's templates. Stop it, never close it."""
        other = copy.copy(self)
        other._template, other._children = None, []
        other._case_folder = f"{self._folder}/case-{number}"
        return other

    @property
    def has_template(self) -> bool:
        """Whether the template that the ranks were forked from still lives. They end with it."""
        return self._template is not None and self._template.alive

    def call(self, key: str, call: Call, doing: str) -> Any:
        return self.templates.call(key, call, doing)

    def start(self, key: str, request: RunRequest) -> None:
        self._template = self.templates.get(key)
        positions = [position for position in self._positions if position.rank < request.world_size]
        positions = [
            replace(position, local_size=min(position.local_size, request.world_size)) for position in positions
        ]
        positions = [devices.with_gpu(position, self._gpus) for position in positions]
        for position in positions:
            ours, theirs = socket.socketpair()
            # A rank that stalls in the middle of a message must not block the supervisor for good.
            limit = struct.pack("ll", int(request.timeout) + 1, 0)
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
            output, their_output = os.pipe()
            os.set_blocking(output, False)
            try:
                pid = self._template.fork(theirs.fileno(), their_output, self.templates.spawns(key), EXIT_WAIT)
            finally:
                theirs.close()
                os.close(their_output)
            self._children.append(Child(position.rank, pid, Connection(ours.detach()), output))
        for position, child in zip(positions, self._children, strict=True):
            with suppress(OSError):  # it is dead already, which the template will report
                child.channel.send((position, self._device, f"{self._case_folder}/{position.rank}", rank_threads()))
                child.channel.send(request)

    def waitables(self) -> list[Any]:
        found: list[Any] = [child.channel for child in self._children if not child.channel.closed]
        found += [child.output for child in self._children if child.output is not None]
        if self._template:
            found.append(self._template.control)
        return found

    def poll(self, ready: list[Any]) -> list[RankEvent]:
        events: list[RankEvent] = []
        for child in self._children:
            if child.channel in ready:
                events += child.receive()
            if child.output in ready:
                events += child.read_output()
        if not self._template:
            return events
        try:
            if self._template.control in ready:
                self._template.read()
        except TemplateLost as error:
            self._template = None
            return events + [Exited(child.rank, f"died because {error}") for child in self._children]
        for child in list(self._children):
            if (code := self._template.exits.pop(child.pid, None)) is not None:
                while not child.channel.closed and child.channel.poll():
                    events += child.receive()
                events += [*self._release(child), Exited(child.rank, describe_exit(code))]
        return events

    def locate(self, force: bool) -> None:
        """Ask each rank where it is. `force` is for one that cannot answer: it prints its stack, and may crash."""
        for child in self._children:
            with suppress(OSError):
                if force:
                    os.kill(child.pid, STACK_SIGNAL)
                else:
                    child.channel.send(True)

    def stop(self) -> list[RankEvent]:
        """End the ranks and all that they started. Return their last output."""
        for child in self._children:
            kill_group(child.pid)
        if self._template and self._device == "cpu":  # they hold nothing that the next case needs
            self._template.forget(child.pid for child in self._children)
        elif template := self._template:
            deadline = time.monotonic() + EXIT_WAIT
            with suppress(TemplateLost):
                while template.alive and any(child.pid not in template.exits for child in self._children):
                    if not template.control.poll(max(0, deadline - time.monotonic())):
                        raise template.lost()
                    template.read()
            template.exits.clear()
        self._template = None
        events = [event for child in list(self._children) for event in self._release(child)]
        shutil.rmtree(self._case_folder, ignore_errors=True)
        return events

    def _release(self, child: Child) -> list[RankEvent]:
        self._children.remove(child)
        child.channel.close()
        events = child.read_output()
        child.close_output()
        return events

    def close(self) -> None:
        self.stop()
        self.templates.close()
        shutil.rmtree(self._folder, ignore_errors=True)
