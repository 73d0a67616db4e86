"""Rank 0's end of the links to the other ranks."""

import pickle
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from halfcheck.errors import NoReference
from halfcheck.script.launchers import LauncherRank
from halfcheck.script.nodes import lost
from halfcheck.script.nodes.frames import Freeze, Frozen, Relayed

FREEZE_WAIT = 5.0  # seconds for all ranks to stop their scripts


class RelayedConnection:
    """Stands for a connection that a script has opened to its own rank's halfcheck."""

    def __init__(self, rank: int, link: Connection, channel: int) -> None:
        self.rank = rank
        self.closed = False
        self._link = link
        self._channel = channel

    def send_bytes(self, data: bytes) -> None:
        try:
            self._link.send(Relayed(self._channel, data))
        except OSError:
            raise NoReference(lost.lost_rank(self.rank)) from None


class Followers:
    """The other ranks of a launch on several machines."""

    def __init__(self, launcher: LauncherRank, links: dict[int, Connection]) -> None:
        self.loss: str | None = None
        """A sentence on the first rank that was lost."""
        self._launcher = launcher
        self._links = links
        self._connections: dict[tuple[int, int], RelayedConnection] = {}

    @property
    def links(self) -> list[Connection]:
        return [link for link in self._links.values() if not link.closed]

    def receive(self) -> list[tuple[RelayedConnection | None, object]]:
        """Return all messages that have come, each with its connection, or with None if a rank's halfcheck sent it."""
        lost.require_launcher(self._launcher)
        found: list[tuple[RelayedConnection | None, object]] = []
        for rank, link in self._links.items():
            while not link.closed and link.poll():
                frame = self._read(rank)
                if not isinstance(frame, Relayed):
                    found.append((None, frame))
                elif frame.data is None:
                    self._connection(rank, frame.channel).closed = True
                else:
                    found.append((self._connection(rank, frame.channel), pickle.loads(frame.data)))
        return found

    def freeze(self) -> None:
        """Stop every other rank's script where it is. One that saw a peer die might answer by saving its model."""
        for link in self.links:
            with suppress(OSError):
                link.send(Freeze())
        deadline = time.monotonic() + FREEZE_WAIT
        for rank, link in self._links.items():
            with suppress(NoReference):
                while not link.closed and link.poll(max(deadline - time.monotonic(), 0)):
                    if isinstance(self._read(rank), Frozen):
                        break

    def _read(self, rank: int) -> object:
        link = self._links[rank]
        try:
            return link.recv()
        except (OSError, EOFError):
            link.close()
            self.loss = self.loss or lost.lost_rank(rank)
            raise NoReference(self.loss) from None
        except KeyboardInterrupt:
            link.close()  # the rest of a half-read message would be taken for the next one
            raise

    def _connection(self, rank: int, channel: int) -> RelayedConnection:
        if (rank, channel) not in self._connections:
            self._connections[rank, channel] = RelayedConnection(rank, self._links[rank], channel)
        return self._connections[rank, channel]
