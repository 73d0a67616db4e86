"""The supervisor's handle on one template: a process that has done the imports, and from which ranks are forked."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from halfcheck.processes.system import kill_session, wait_for_session

# Imports make many objects and little garbage, so the collector stays off until the first call has returned.
START = "import gc, sys; gc.disable(); from halfcheck.processes.forker import Forker; Forker(int(sys.argv[1])).serve()"
PATIENCE = 2.0  # seconds before a wait is announced
REMINDER = 20.0  # seconds between later announcements
KEPT_OUTPUT = 8000  # characters


class TemplateLost(Exception):
    """A template process died, or stopped answering."""


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code} before it had finished"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:  # a real-time signal has no name
        return f"was killed by {-code}"


class Template:
    def __init__(self, environment: dict[str, str], name: str = "the template process") -> None:
        self._name = name
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", START, str(theirs.fileno())],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C goes to the supervisor alone, which cleans up in order
            )
        self.control = Connection(os.dup(self._socket.fileno()))
        self.hazard: str | None = None
        self.exits: dict[int, int] = {}
        self._forgotten: set[int] = set()
        self._output = ""

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def submit(self, function: Callable[[], Any]) -> None:
        try:
            self.control.send(("call", function))
        except OSError:
            raise self.lost() from None

    def adopt(self, environment: dict[str, str]) -> None:
        """Have a template that was started early take on the variables that it would have been started with."""
        with suppress(OSError):  # its first call reports that
            self.control.send(("adopt", environment))

    def result(self, timeout: float, waiting: Callable[[float], None]) -> Any:
        """Wait for the result of the submitted call, which may be an exception."""
        assert self._process.stdout
        output = self._process.stdout.fileno()
        start = time.monotonic()
        next_note = PATIENCE
        while True:
            ready = wait([self.control, output], PATIENCE / 4)
            elapsed = time.monotonic() - start
            if output in ready:
                self._output = (self._output + os.read(output, 2**16).decode(errors="replace"))[-KEPT_OUTPUT:]
            if self.control in ready:
                notice, value, detail = self._receive()
                if notice == "returned":
                    self.hazard = detail
                    return value
                self._exited(value, detail)
            if elapsed > timeout:
                raise self.lost(f"gave no answer in {timeout:.0f} s")
            if elapsed > next_note:
                waiting(elapsed)
                next_note = elapsed + REMINDER

    def fork(self, channel: int, output: int, spawn: bool, timeout: float) -> int:
        try:
            self.control.send(("fork", spawn))
            socket.send_fds(self._socket, [b"."], [channel, output])
        except OSError:
            raise self.lost() from None
        while self.control.poll(timeout):
            if (pid := self.read()) is not None:
                return pid
        raise self.lost(f"gave no answer in {timeout:.0f} s")

    def read(self) -> int | None:
        """Take in one notice: an exit is noted in `exits`, and the pid of a new child is returned."""
        notice, pid, code = self._receive()
        if notice == "started":
            return pid
        self._exited(pid, code)
        return None

    def forget(self, pids: Iterable[int]) -> None:
        """Pass over the exits of these children, which have been killed."""
        self._forgotten.update(pid for pid in pids if self.exits.pop(pid, None) is None)

    def _exited(self, pid: int, code: int) -> None:
        if pid in self._forgotten:
            self._forgotten.remove(pid)
        else:
            self.exits[pid] = code

    def _receive(self) -> Any:
        try:
            return self.control.recv()
        except (EOFError, OSError):
            raise self.lost() from None

    def lost(self, how: str | None = None) -> TemplateLost:
        self.close()
        how = how or describe_exit(self._process.returncode)
        return TemplateLost(f"{self._name} {how}\n{self._output}".strip())

    def close(self) -> None:
        if self.control.closed:
            return
        kill_session(self._process.pid)
        wait_for_session(self._process.pid)
        self._process.wait()
        assert self._process.stdout
        os.set_blocking(self._process.stdout.fileno(), False)
        self._output += (self._process.stdout.read() or b"").decode(errors="replace")[-KEPT_OUTPUT:]
        for handle in (self.control, self._socket, self._process.stdout):
            handle.close()
