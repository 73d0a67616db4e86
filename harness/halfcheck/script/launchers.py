"""Runs under a launcher such as torchrun: rank 0's halfcheck judges, and the others only start their scripts."""

import os
import pickle
import stat
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection
from pathlib import Path

from halfcheck.errors import BadInput
from halfcheck.script.messages import Ended
from halfcheck.script.processes import Processes

POLL = 0.05  # seconds
LONGEST_FOLDER = 60  # characters; the path of a socket has about 100 at most


@dataclass(frozen=True)
class Seat:
    """This process's place among those that a launcher has started."""

    rank: int = 0
    ranks: int = 1
    job: str = ""

    @classmethod
    def find(cls) -> "Seat":
        variables = os.environ
        if not {"RANK", "WORLD_SIZE", "MASTER_PORT"} <= variables.keys() or variables["WORLD_SIZE"] == "1":
            return cls()
        ranks = int(variables["WORLD_SIZE"])
        if int(variables.get("LOCAL_WORLD_SIZE") or variables.get("LOCAL_SIZE") or ranks) != ranks:
            raise BadInput("halfcheck run follows the ranks of one machine; launch it on a single node")
        return cls(int(variables["RANK"]), ranks, f"port-{variables['MASTER_PORT']}")

    @property
    def address(self) -> Path:
        """The judge's socket. What comes through it is unpickled, so nobody else may reach its folder."""
        parent = tempfile.gettempdir()
        folder = Path(parent if len(os.fsencode(parent)) <= LONGEST_FOLDER else "/tmp", f"halfcheck-{os.getuid()}")
        folder.mkdir(0o700, exist_ok=True)
        found = folder.lstat()
        if found.st_uid != os.getuid() or found.st_mode != stat.S_IFDIR | 0o700:
            raise BadInput(f"{folder} is not a private folder of yours; remove it, or set TMPDIR")
        return folder / (self.job or str(os.getpid()))


def follow(seat: Seat, arguments: list[str], timeout: float) -> None:
    """Run this rank's script until the judge is through."""
    with _connect(seat.address, timeout) as judge:
        script = Processes(arguments, None, seat.address)
        try:
            while (code := script.exit_codes()[0]) is None:
                if judge.poll(POLL):
                    return
            with suppress(OSError):
                judge.send_bytes(pickle.dumps(Ended(seat.rank, code)))
                judge.poll(None)
        finally:
            script.kill()


def _connect(address: Path, timeout: float) -> Connection:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(OSError):
            return Client(str(address))
        time.sleep(POLL)
    raise BadInput("rank 0 did not start halfcheck run. If no launcher is at work, unset RANK and WORLD_SIZE")
