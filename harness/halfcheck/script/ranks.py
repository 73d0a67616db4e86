"""The supervisor's connections to a script's ranks."""

import math
import os
import pickle
import signal
import time
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection
from typing import Any

from halfcheck.errors import NoReference
from halfcheck.processes.template import describe_exit
from halfcheck.record.step import StepRecord
from halfcheck.script import sockets
from halfcheck.script.evidence import loop_of
from halfcheck.script.launchers import LauncherRank
from halfcheck.script.messages import CannotFollow, Continue, Crashed, Ended, ReplayRequest
from halfcheck.script.nodes.followers import Followers, RelayedConnection
from halfcheck.script.options import ScriptOptions
from halfcheck.script.processes import ScriptProcesses
from halfcheck.script.switchboard import Switchboard

# Ranks step together. Once one has, the others get as long again, and this many seconds more.
GRACE_SECONDS = 30
# The time limit is at least this many of the script's longest step. On a GPU, fp32 can take 16 times as long as bf16,
# and a noise sample twice as long as that.
STEPS_IN_TIME_LIMIT = 32

Sender = Connection | RelayedConnection


class WouldDoHarm(Exception):
    """The script has been stopped just before it changed a checkpoint. The steps so far still count."""


class ScriptRanks:
    """Starts a script, and exchanges messages with the probe in each of its ranks."""

    def __init__(
        self, options: ScriptOptions, launcher: LauncherRank | None, followers: Followers | None = None
    ) -> None:
        self.crash: Crashed | None = None
        self.kept: set[str] = set()
        """The files and folders that the script was kept from changing."""
        self._cwd = options.cwd
        self._timeout = options.timeout
        self._followers = followers
        self._ranks: dict[int, Sender] = {}
        # Under a launcher, the other ranks' halfcheck processes start their scripts and report how those ended.
        self._follower_count = launcher.world_size - 1 if launcher else 0
        self._follower_exit_codes: dict[int, int] = {}

        address = launcher.address if launcher and not followers else sockets.new_address()
        with ExitStack() as resources:
            self._switchboard = resources.enter_context(closing(Switchboard(address)))
            self._script = resources.enter_context(closing(ScriptProcesses(options, address)))
            self._resources = resources.pop_all()

    def close(self) -> None:
        """End the script, without letting it run another line."""
        with self._resources:
            self._script.freeze()
            if self._followers:
                self._followers.freeze()
            self._switchboard.close()

    def next_step(self) -> list[StepRecord] | None:
        """Wait until every rank has taken a step. Return None if the script ends first, or raise `NoReference`."""
        records: dict[int, StepRecord] = {}
        start = time.monotonic()
        deadline = start + self._timeout
        while not records or len(records) < max(record.ranks for record in records.values()):
            # The exit codes are read first, so that a rank's last message is never missed.
            exit_codes = dict(enumerate(self._script.exit_codes())) | self._follower_exit_codes
            messages = self._receive()
            for connection, record in messages:
                if self._ranks.setdefault(record.rank, connection) is not connection:
                    raise NoReference(f"two processes train as rank {record.rank}; only one job can be followed")
                records[record.rank] = record
                now = time.monotonic()
                deadline = min(deadline, now + (now - start) + GRACE_SECONDS)
            if messages:
                continue
            self._raise_if_failed(exit_codes)
            if None not in exit_codes.values() and len(self._follower_exit_codes) == self._follower_count:
                return None
            if time.monotonic() > deadline:
                raise NoReference(self._why_late(records))
        longest = max(loop_of(record).seconds for record in records.values())
        self._timeout = max(self._timeout, math.floor(longest) * STEPS_IN_TIME_LIMIT)
        return [records[rank] for rank in sorted(records)]

    def ask(self, questions: list[ReplayRequest]) -> list[Any]:
        """Put one question to each rank. They all work at once, so a custom function may talk to its peers."""
        self._send(questions)
        answers: dict[Sender, Any] = {}
        deadline = time.monotonic() + self._timeout
        while len(answers) < len(self._ranks):
            answers.update(self._receive())
            for rank, connection in self._ranks.items():
                if connection.closed:
                    raise NoReference(
                        f"rank {rank} died while it replayed a step in fp32; it may have run out of memory"
                    )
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

    def _messages(self) -> list[tuple[Any, Any]]:
        """Wait a moment, and return all that has come, each message with its sender."""
        arrived = self._switchboard.receive(self._followers.links if self._followers else ())
        # The other machines come first, since a loss there also makes the script fail here.
        relayed = self._followers.receive() if self._followers else []
        local = [(connection, pickle.loads(data)) for connection, data in arrived if data is not None]
        return [*relayed, *local]

    def _receive(self) -> list[tuple[Sender, Any]]:
        """Wait a moment, and return the records and answers that have come."""
        found = []
        for sender, message in self._messages():
            match message:
                case CannotFollow(reason):
                    raise NoReference(reason)
                case ("stopped", reason):  # these two come from the guard, which cannot import our classes
                    raise WouldDoHarm(reason)
                case ("kept", path) if isinstance(sender, RelayedConnection):
                    self.kept.add(f"{path} on rank {sender.rank}")
                case ("kept", path):
                    self.kept.add(os.path.relpath(path, self._cwd))
                case Crashed():
                    self.crash = message
                case Ended(rank, code):
                    self._follower_exit_codes[rank] = code
                case _:
                    found.append((sender, message))
        return found

    def _why_late(self, records: dict[int, StepRecord]) -> str:
        if not records:
            return f"the script passed the time limit of {self._timeout:g} s without an optimizer step; raise --timeout"
        first = next(iter(records.values()))
        absent = min(set(range(first.ranks)) - records.keys())
        if first.update.skipped:
            return (
                f"rank {first.rank} skipped the step at {loop_of(first).place} for an overflow, and rank {absent} "
                "never ended it: the ranks seem to disagree on skipping, which would hang a real run too"
            )
        return f"rank {first.rank} took the step at {loop_of(first).place}, and rank {absent} did not"

    def _raise_if_failed(self, exit_codes: dict[int, int | None]) -> None:
        for rank, code in exit_codes.items():
            if code is None or code == 0:
                continue
            script = f"the script of rank {rank}" if self._followers else "the script"
            reason = f"{script} {describe_exit(code)}"
            if code > 0:
                reason += "; its own output is on its node" if self._followers and rank else "; its own output is above"
            elif code == -signal.SIGKILL:
                reason += ". If memory ran out, that may be because watching takes more of it"
            raise NoReference(reason)
