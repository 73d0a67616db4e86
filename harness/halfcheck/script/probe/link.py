"""The connection from a process of the script to the process that judges it."""

import os
import pickle
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from typing import Any, NoReturn

from halfcheck.errors import NoReference
from halfcheck.script.messages import CannotFollow, Continue, ReplayRequest

ADDRESS = "HALFCHECK_RUN_SOCKET"


class Link:
    """Sends messages to the judge and waits for its answers. The first message opens the connection."""

    def __init__(self) -> None:
        self._connections: dict[int, Connection] = {}  # by process, since a fork must not share its parent's

    def send(self, message: Any) -> None:
        for stream in (sys.stdout, sys.stderr):  # this process may be killed at any time from here on
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        try:
            if os.getpid() not in self._connections:
                self._connections[os.getpid()] = Client(os.environ[ADDRESS])
            # Pickled here, since a connection would pass tensors through shared memory.
            self._connections[os.getpid()].send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
        except OSError:
            _die()

    def report(self, record: object, answer: Callable[[ReplayRequest], Any], source_line: str) -> Continue:
        """Send a step's record, and answer the judge's requests until it has finished."""
        self.send(record)
        # A new thread has none of the script's modes: no autocast, no default device, no hooks on saved tensors.
        with ThreadPoolExecutor(1) as thread:
            while isinstance(request := self._receive(), ReplayRequest):
                try:
                    self.send(thread.submit(answer, request).result())
                except NoReference as error:
                    self.cannot_follow(f"the step at {source_line} cannot be judged: {error}")
        return request

    def note_provoked(self) -> None:
        """Tell the guard of the user's files that the weights will no longer be those of an unwatched run."""
        sys.audit("halfcheck.provoked")

    def cannot_follow(self, reason: str) -> NoReturn:
        """Tell the judge that there can be no verdict, and wait for it to end this process."""
        self.send(CannotFollow(reason))
        while True:
            self._receive()

    def _receive(self) -> Any:
        try:
            return pickle.loads(self._connections[os.getpid()].recv_bytes())
        except (OSError, EOFError):
            _die()


def _die() -> NoReturn:
    """Kill the script. With the judge gone, it must not go on, nor run handlers that might save its model."""
    os.killpg(0, signal.SIGKILL)
    raise SystemExit
