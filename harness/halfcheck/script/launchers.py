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
    spans_nodes: bool
    """Whether some of the ranks are on other machines."""
    is_first_on_node: bool
    parent: int
    """The launcher's process id."""

    @property
    def address(self) -> Path:
        """The supervisor's socket on a single machine, whose name every rank of the job can work out."""
        return sockets.address(f"port-{self.master_port}")


def find_rank() -> LauncherRank | None:
    """Return this process's place, if a launcher has started it as one of several ranks."""
    variables = os.environ
    if not {"RANK", "WORLD_SIZE", "MASTER_PORT"} <= variables.keys() or variables["WORLD_SIZE"] == "1":
        return None
    world_size = int(variables["WORLD_SIZE"])
    spans_nodes = _spans_nodes(variables)
    if spans_nodes:
        _require_torchruns_store(variables)
    is_first_on_node = variables.get("LOCAL_RANK") == "0"
    return LauncherRank(
        int(variables["RANK"]), world_size, variables["MASTER_PORT"], spans_nodes, is_first_on_node, os.getppid()
    )


def _spans_nodes(variables: Mapping[str, str]) -> bool:
    if local_size := variables.get("LOCAL_WORLD_SIZE") or variables.get("LOCAL_SIZE"):
        return int(local_size) != int(variables["WORLD_SIZE"])
    return variables.get("SLURM_STEP_NUM_NODES", "1") != "1"


def _require_torchruns_store(variables: Mapping[str, str]) -> None:
    """The ranks meet in the launcher's store. One of their own would take the port that the script needs."""
    if not {"TORCHELASTIC_RUN_ID", "GROUP_RANK", "MASTER_ADDR"} <= variables.keys():
        raise BadInput(
            "the ranks are on several machines, where halfcheck run needs torchrun to link them. On each machine, "
            "start it as `torchrun --nnodes N ... -m halfcheck run train.py`"
        )
    if variables.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        raise BadInput(
            "torchrun does not share its store with the ranks, and halfcheck run needs it to link several machines. "
            "Use --rdzv-backend static or c10d, and unset TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
        )


def without_launcher_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which a script does not take itself for a rank of its caller's job."""
    return {
        name: value
        for name, value in environment.items()
        if name not in LAUNCHER_VARIABLES and not name.startswith("TORCHELASTIC_")
    }


def follow(options: ScriptOptions, launcher: LauncherRank) -> None:
    """Run the script of a rank other than 0 on a single machine, until the supervisor on rank 0 hangs up."""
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
    raise BadInput(
        "rank 0 did not start halfcheck run on this machine. Several machines need torchrun; if no launcher is at "
        "work, unset RANK and WORLD_SIZE"
    )
