"""The judge's end of the lines to a script's ranks."""

import pickle
import socket
import time
from multiprocessing.connection import Connection, wait
from typing import Any

from halfcheck.errors import NoReference
from halfcheck.processes.template import describe_exit
from halfcheck.record.step import StepRecord
from halfcheck.script.launchers import POLL, Seat
from halfcheck.script.messages import CannotFollow, Continue, Crashed, Ended, ReplayRequest
from halfcheck.script.processes import Processes

# Ranks step together. Once one has, the others get as long again, and this many seconds more.
STRAGGLING = 30


class Ranks:
    def __init__(self, seat: Seat, arguments: list[str], world_size: int | None, timeout: float) -> None:
        self.crash: Crashed | None = None
        self._timeout, self._address, self._elsewhere = timeout, seat.address, seat.ranks - 1
        self._address.unlink(missing_ok=True)
        self._listener = socket.create_server(str(self._address), family=socket.AF_UNIX)
        self._connections: list[Connection] = []
        self._ranks: dict[int, Connection] = {}
        self._ended: dict[int, int] = {}
        self._script = Processes(arguments, world_size, self._address)

    def close(self) -> None:
        """End the script, without letting it run another line."""
        self._script.freeze()
        self._listener.close()
        for connection in self._connections:
            connection.close()
        self._script.kill()
        self._address.unlink(missing_ok=True)

    def next_step(self) -> list[StepRecord] | None:
        """Wait until every rank has taken a step. Return None if the script ends first, or raise `NoReference`."""
        records: dict[int, StepRecord] = {}
        start = time.monotonic()
        deadline = start + self._timeout
        while not records or len(records) < max(record.ranks for record in records.values()):
            codes = [*self._script.exit_codes(), *self._ended.values()]
            if messages := self._receive():
                for connection, record in messages:
                    if self._ranks.setdefault(record.rank, connection) is not connection:
                        raise NoReference(f"two processes train as rank {record.rank}; only one job can be followed")
                    records[record.rank] = record
                    deadline = min(deadline, 2 * time.monotonic() - start + STRAGGLING)
            elif failed := next(filter(None, codes), None):
                raise NoReference(f"the script {describe_exit(failed)}" + "; its own output is above" * (failed > 0))
            elif None not in codes and len(self._ended) == self._elsewhere:
                return None
            elif time.monotonic() > deadline:
                raise NoReference(self._late(records))
        return [records[rank] for rank in sorted(records)]

    def ask(self, questions: list[ReplayRequest]) -> list[Any]:
        """Put one question to each rank. They all work at once, so a custom function may talk to its peers."""
        self._send(questions)
        answers: dict[Connection, Any] = {}
        deadline = time.monotonic() + self._timeout
        while len(answers) < len(self._ranks):
            answers.update(self._receive())
            if any(connection.closed for connection in self._ranks.values()):
                raise NoReference("a rank died while it replayed a step in fp32; it may have run out of memory")
            if time.monotonic() > deadline:
                raise NoReference(f"replaying a step passed the time limit of {self._timeout:g} s; raise --timeout")
        return [answers[self._ranks[rank]] for rank in sorted(self._ranks)]

    def resume(self, order: Continue) -> None:
        self._send([order] * len(self._ranks))

    def _send(self, messages: list[Any]) -> None:
        for rank, message in zip(sorted(self._ranks), messages, strict=True):
            try:
                self._ranks[rank].send_bytes(pickle.dumps(message))
            except OSError:
                raise NoReference(f"rank {rank} died in the middle of a step") from None

    def _receive(self) -> list[tuple[Connection, Any]]:
        """Wait a moment, and return the records and answers that have come."""
        found = []
        if self._listener in wait([self._listener, *self._connections], POLL):
            self._connections.append(Connection(self._listener.accept()[0].detach()))
            return self._receive()
        for ready in [each for each in self._connections if each.poll()]:
            try:
                message = pickle.loads(ready.recv_bytes())
            except (OSError, EOFError):
                ready.close()
                self._connections.remove(ready)
                continue
            match message:
                case CannotFollow(reason):
                    raise NoReference(reason)
                case Crashed():
                    self.crash = message
                case Ended(rank, code):
                    self._ended[rank] = code
                case _:
                    found.append((ready, message))
        return found

    def _late(self, records: dict[int, StepRecord]) -> str:
        for record in records.values():
            absent = min(set(range(record.ranks)) - records.keys())
            return f"rank {record.rank} took the step at {record.place}, and rank {absent} did not"
        return f"the script passed the time limit of {self._timeout:g} s without an optimizer step; raise --timeout"
