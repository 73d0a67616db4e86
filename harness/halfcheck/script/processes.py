"""Starts a script as `python` or `torchrun` would, and ends all that it has started."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path

import psutil

from halfcheck.processes import system
from halfcheck.script import probe
from halfcheck.script.probe.frameworks import GROUP
from halfcheck.script.probe.link import ADDRESS

BOOT = Path(probe.__file__).with_name("boot")


class Processes:
    def __init__(self, arguments: list[str], world_size: int | None, address: Path) -> None:
        system.adopt_orphans()
        path = os.pathsep.join(filter(None, [str(BOOT), os.environ.get("PYTHONPATH")]))
        shared = os.environ | {ADDRESS: str(address), "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
        shared["HALFCHECK_RUN_MODULES"] = " ".join(entry_points(group=GROUP).names)
        # In a session of its own, Ctrl-C does not reach the script, which might answer it by saving its model.
        self._children = [
            subprocess.Popen(
                [sys.executable, *arguments],
                env=shared | own,
                start_new_session=True,
                preexec_fn=lambda: system.die_with_parent(signal.SIGKILL),
            )
            for own in (_as_under_torchrun(world_size) if world_size else [{}])
        ]

    def exit_codes(self) -> list[int | None]:
        return [child.poll() for child in self._children]

    def freeze(self) -> list[psutil.Process]:
        """Stop every process where it is, so that none can react to the end of another."""
        frozen: list[psutil.Process] = []
        while fresh := [each for each in psutil.Process().children(recursive=True) if each not in frozen]:
            for process in fresh:
                with suppress(psutil.Error):
                    process.suspend()
            frozen += fresh
        return frozen

    def kill(self) -> None:
        frozen = self.freeze()
        for process in frozen:
            with suppress(psutil.Error):
                process.kill()
        for child in self._children:
            child.wait()
        psutil.wait_procs(frozen, timeout=10)


def _as_under_torchrun(world_size: int) -> list[dict[str, str]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "halfcheck"}
    shared |= {"GROUP_RANK": 0, "GROUP_WORLD_SIZE": 1, "TORCHELASTIC_RESTART_COUNT": 0, "TORCHELASTIC_MAX_RESTARTS": 0}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), world_size)
    shared |= {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", 1)} if world_size > 1 else {}
    ranks = (shared | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), rank) for rank in range(world_size))
    return [{key: str(value) for key, value in each.items()} for each in ranks]
