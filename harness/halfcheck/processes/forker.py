"""The template process: it runs calls that warm it up, and forks ranks on request."""

import gc
import os
import signal
import socket
import sys
import tempfile
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from halfcheck.errors import BadInput, Unavailable
from halfcheck.processes import devices, rank, system
from halfcheck.processes.system import kill_group, kill_session


class Forker:
    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self.control = Connection(descriptor)
        self.socket = socket.socket(fileno=os.dup(descriptor))
        self.wake, self.waker = socket.socketpair()
        self.children: set[int] = set()

    def serve(self) -> NoReturn:
        self.waker.setblocking(False)
        signal.set_wakeup_fd(self.waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self.leave)
        system.die_with_parent(signal.SIGTERM)
        try:
            while True:
                ready = wait([self.control, self.wake])
                if self.wake in ready:
                    self.wake.recv(4096)
                    self.reap()
                if self.control in ready:
                    self.obey(*self.control.recv())
        except (EOFError, ConnectionError):
            pass
        except BaseException:
            traceback.print_exc()
        self.leave()

    def obey(self, command: str, argument: Any) -> None:
        if command == "call":
            self.control.send(self.call(argument))
        elif command == "fork":
            self.control.send(self.fork(argument))
        else:
            self.adopt(argument)

    def adopt(self, environment: dict[str, str]) -> None:
        """Go on as if this process had been started with these variables."""
        os.environ.clear()
        os.environ.update(environment)
        sys.path[:] = dict.fromkeys([*environment["PYTHONPATH"].split(os.pathsep), *sys.path])
        tempfile.tempdir = None

    def call(self, function: Any) -> tuple[str, Any, str | None]:
        try:
            result = function()
        except (BadInput, Unavailable) as error:
            result = error
        gc.freeze()  # the collector then leaves these pages alone, and children need not copy them
        gc.enable()
        return "returned", result, devices.fork_hazard() or system.fork_hazard()

    def fork(self, spawn: bool) -> tuple[str, int, None]:
        _, (channel, output), _, _ = socket.recv_fds(self.socket, 1, 2)
        if (pid := os.fork()) == 0:
            try:
                self.become_rank(channel, output, spawn)
            finally:
                os._exit(1)
        with suppress(OSError):  # the child does the same, whoever comes first
            os.setpgid(pid, pid)
        os.close(channel)
        os.close(output)
        self.children.add(pid)
        return "started", pid, None

    def become_rank(self, channel: int, output: int, spawn: bool) -> None:
        os.setpgid(0, 0)
        system.die_with_parent(signal.SIGKILL)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for inherited in (self.control, self.socket, self.wake, self.waker):
            inherited.close()
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        if spawn:
            os.set_inheritable(channel, True)
            os.execv(sys.executable, [sys.executable, "-P", "-m", rank.__name__, str(channel)])
        gc.enable()
        rank.main(channel)

    def reap(self) -> None:
        for pid in list(self.children):
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                kill_group(pid)
                self.children.remove(pid)
                self.control.send(("exited", pid, os.waitstatus_to_exitcode(status)))

    def leave(self, *_: object) -> NoReturn:
        kill_session(os.getpid())
        os._exit(1)
