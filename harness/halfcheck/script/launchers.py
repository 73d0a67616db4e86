"""Runs under a launcher such as torchrun: rank 0's halfcheck judges, and the others only start their scripts."""

import os
import pickle
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection
from pathlib import Path

from halfcheck.errors import BadInput, NoReference
from halfcheck.script import sockets
from halfcheck.script.messages import CannotFollow, Ended
from halfcheck.script.options import ScriptOptions
from halfcheck.script.processes import ScriptProcesses

LAUNCHER_VARIABLES = {
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_SIZE",
    "LOCAL_WORLD_SIZE",
    "NODE_RANK",
    "CROSS_RANK",
    "CROSS_SIZE",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "ROLE_NAME",
    "ROLE_RANK",
    "ROLE_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
}


@dataclass(frozen=True)
class LauncherRank:
    """This process's place among those that a launcher has started."""

    rank: int
    world_size: int
    master_port: str

    @property
    def address(self) -> Path:
        """The supervisor's socket, whose name every rank of the job can work out."""
        return sockets.address(f"port-{self.master_port}")


def find_rank() -> LauncherRank | None:
    """Return this process's place, if a launcher has started it as one of several ranks."""
    variables = os.environ
    if not {"RANK", "WORLD_SIZE", "MASTER_PORT"} <= variables.keys() or variables["WORLD_SIZE"] == "1":
        return None
    world_size = int(variables["WORLD_SIZE"])
    local_size = int(variables.get("LOCAL_WORLD_SIZE") or variables.get("LOCAL_SIZE") or world_size)
    if local_size != world_size:
        raise BadInput("halfcheck run follows the ranks of one machine; launch it on a single node")
    return LauncherRank(int(variables["RANK"]), world_size, variables["MASTER_PORT"])


def without_launcher_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which a script does not take itself for a rank of its caller's job."""
    return {
        name: value
        for name, value in environment.items()
        if name not in LAUNCHER_VARIABLES and not name.startswith("TORCHELASTIC_")
    }


def follow(options: ScriptOptions, launcher: LauncherRank) -> None:
    """Run the script of a rank other than 0, until the supervisor on rank 0 hangs up."""
    with (
        _connect(launcher.address, options.timeout) as supervisor,
        closing(ScriptProcesses(options, launcher.address)) as script,
    ):
        try:
            while (code := script.exit_codes()[0]) is None:
                if supervisor.poll(sockets.POLL_SECONDS):
                    return
            ending: Ended | CannotFollow = Ended(launcher.rank, code)
        except NoReference as error:
            ending = CannotFollow(str(error))
        with suppress(OSError):
            supervisor.send_bytes(pickle.dumps(ending))
            supervisor.poll(None)


def _connect(address: Path, timeout: float) -> Connection:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(OSError):
            return Client(str(address))
        time.sleep(sockets.POLL_SECONDS)
    raise BadInput("rank 0 did not start halfcheck run. If no launcher is at work, unset RANK and WORLD_SIZE")
