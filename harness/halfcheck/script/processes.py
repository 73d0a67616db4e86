"""Starts a script as `python` or `torchrun` would, and ends all that it has started."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from importlib.metadata import entry_points
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from halfcheck.errors import NoReference
from halfcheck.script import probe, reaper, sockets
from halfcheck.script.options import ScriptOptions
from halfcheck.script.probe.compiled import EAGER
from halfcheck.script.probe.forced_autocast import AS
from halfcheck.script.probe.frameworks import GROUP
from halfcheck.script.probe.link import ADDRESS
from halfcheck.script.probe.no_dropout import NO_DROPOUT
from halfcheck.script.probe.rounding_watch import PROFILE
from halfcheck.script.probe.seeding import SEED
from halfcheck.script.probe.summaries import FINGERPRINT
from halfcheck.script.probe.unwatched import SKIP

BOOT = Path(probe.__file__).with_name("boot")
LOOPBACK = "127.0.0.1"


class ScriptProcesses:
    """The processes of a running script. Their probes connect to the socket at `address`."""

    def __init__(self, options: ScriptOptions, address: Path) -> None:
        with ExitStack() as resources:
            scratch = sockets.new_address()
            scratch.mkdir()
            resources.callback(shutil.rmtree, scratch, ignore_errors=True)
            shared = with_probe(options.environment) | {
                ADDRESS: str(address),
                SKIP: str(options.skip),
                EAGER: "1" if options.eager else "",
                SEED: "" if options.seed is None else str(options.seed),
                NO_DROPOUT: "" if options.dropout else "1",
                FINGERPRINT: "1" if options.report else "",
                PROFILE: "1" if options.profile else "",
                AS: options.as_format or "",
                "HALFCHECK_RUN_SCRATCH": str(scratch),
                "HALFCHECK_RUN_START": str(time.time_ns()),
            }
            if options.seed is not None:  # the order of a set of strings follows this one
                shared.setdefault("PYTHONHASHSEED", str(options.seed))
            environments = [shared]
            if options.world_size:
                port = resources.enter_context(_reserve_port()).getsockname()[1]
                environments = _as_under_torchrun(shared, options.world_size, port)
            self._reaper, reapers_end = Pipe()
            with reapers_end:
                resources.callback(start_reaper(reapers_end).wait)
            resources.callback(self._dismiss_reaper)
            self._reaper.send((options.command, environments, str(options.cwd), [str(address), str(scratch)]))
            self._resources = resources.pop_all()

    def exit_codes(self) -> list[int | None]:
        """Return each rank's exit code, or None while it runs."""
        try:
            self._reaper.send(reaper.EXIT_CODES)
            codes, escaped = self._reaper.recv()
        except (OSError, EOFError):
            raise NoReference("the script's parent process was ended from outside, and the script with it") from None
        if escaped:
            raise NoReference(
                f"the script started `{escaped}`, which loads torch out of halfcheck's sight, and so was stopped. That "
                "Python ignores PYTHONPATH or has no halfcheck; give halfcheck the script that does the training"
            )
        return codes

    def freeze(self) -> None:
        """Stop every process where it is."""
        with suppress(OSError, EOFError):
            self._reaper.send(reaper.FREEZE)
            self._reaper.recv()

    def close(self) -> None:
        """Kill every process, and wait until they are gone."""
        self._resources.close()

    def _dismiss_reaper(self) -> None:
        with self._reaper, suppress(OSError):
            self._reaper.send(reaper.KILL)


def start_reaper(connection: Connection) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", reaper.__file__, str(connection.fileno())],
        pass_fds=[connection.fileno()],
        start_new_session=True,  # Ctrl-C must not reach the script, which might answer it by saving its model
    )


def with_probe(environment: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which every Python process installs the probe when it imports torch."""
    folders = [str(BOOT)]
    if environment.get("PYTHONPATH"):
        folders.append(environment["PYTHONPATH"])
    return {
        **environment,
        "PYTHONPATH": os.pathsep.join(folders),
        "PYTHONUNBUFFERED": "1",
        "HALFCHECK_RUN_MODULES": " ".join(entry_points(group=GROUP).names),
    }


def _reserve_port() -> socket.socket:
    """Bind a port without listening on it. The system then gives it to nobody else, yet rank 0 can listen there."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((LOOPBACK, 0))
    return reservation


def _as_under_torchrun(environment: dict[str, str], world_size: int, port: int) -> list[dict[str, str]]:
    """Return the environment of each rank.

    torchrun itself would hide a rank's exit code or signal behind its own 1. When one rank fails, it also sends
    SIGTERM to the others, which a script may answer by saving its model.
    """
    shared = environment | {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "ROLE_WORLD_SIZE": str(world_size),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "TORCHELASTIC_RUN_ID": "halfcheck",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }
    if world_size > 1:
        shared.setdefault("OMP_NUM_THREADS", "1")
    return [shared | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)) for rank in range(world_size)]
