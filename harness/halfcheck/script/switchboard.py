"""The private socket to which the probe and the guard of a script connect."""

import socket
from collections.abc import Iterable
from multiprocessing.connection import Connection, wait
from pathlib import Path

from halfcheck.script import sockets


class Switchboard:
    """Accepts the connections of this machine's processes, and reads their messages without unpickling them."""

    def __init__(self, address: Path) -> None:
        address.unlink(missing_ok=True)
        self._address = address
        self._listener = socket.create_server(str(address), family=socket.AF_UNIX)
        self._connections: list[Connection] = []

    def receive(self, others: Iterable[Connection] = ()) -> list[tuple[Connection, bytes | None]]:
        """Wait a moment, or until one of `others` can be read, and return the next message of each connection.

        None stands for the end of a connection, which is then closed.
        """
        while self._listener in wait([self._listener, *self._connections, *others], sockets.POLL_SECONDS):
            accepted, _ = self._listener.accept()
            accepted.setblocking(True)  # whatever default timeout the caller has given to sockets
            self._connections.append(Connection(accepted.detach()))
        found: list[tuple[Connection, bytes | None]] = []
        for ready in [each for each in self._connections if each.poll()]:
            try:
                found.append((ready, ready.recv_bytes()))
            except (OSError, EOFError):
                ready.close()
                self._connections.remove(ready)
                found.append((ready, None))
        return found

    def close(self) -> None:
        self._listener.close()
        for connection in self._connections:
            connection.close()
        self._address.unlink(missing_ok=True)
