"""The reaper is the parent process of a script's ranks. It starts them, and in the end kills all that they started.

Linux hands the reaper every descendant whose own parent has ended, so neither an orphan nor a process in a new session
gets away. That takes a process of its own: halfcheck's caller has other children, and may be killed without warning.

The file runs as a program and imports nothing from halfcheck, since that would import torch.
"""

import ctypes
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

EXIT_CODES = "exit codes"
FREEZE = "freeze"
KILL = "kill"

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
PARENT_CHECK_SECONDS = 0.2
TORCH_LIBRARY = b"libtorch_python"
PROBE_MARK = b"probe/boot/sitecustomize.py"


class Reaper:
    def __init__(self, supervisor: Connection) -> None:
        self.supervisor = supervisor
        self._parent = os.getppid()
        self._leftovers: list[str] = []  # the run's socket and scratch folder
        self._escaped: str | None = None
        self._last_search = 0.0
        self._ranks: list[subprocess.Popen[bytes]] = []

    def serve(self) -> None:
        """Start the script, and kill it once the supervisor says so or is gone."""
        _prctl(PR_SET_CHILD_SUBREAPER, 1)
        try:
            with suppress(EOFError, ConnectionError):
                arguments, environments, cwd, self._leftovers = self.supervisor.recv()
                for environment in environments:
                    self._ranks.append(self.start_rank(arguments, environment, cwd))
                signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
                self._answer_requests()
        finally:
            self._kill()
            for path in self._leftovers:
                shutil.rmtree(path, ignore_errors=True)
                with suppress(OSError):
                    os.remove(path)

    def start_rank(self, arguments: list[str], environment: dict[str, str], cwd: str) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, *arguments],
            env=environment,
            cwd=cwd,
            start_new_session=True,  # a rank that loses the supervisor kills its own process group
            preexec_fn=lambda: _prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
        )

    def _answer_requests(self) -> None:
        # A fork of the supervisor may keep the connection open, so its end does not always show there.
        while os.getppid() == self._parent:
            self._stop_escaped_child()
            if not self.supervisor.poll(PARENT_CHECK_SECONDS):
                continue
            request = self.supervisor.recv()
            if request == KILL:
                return
            if request == FREEZE:
                _freeze_descendants()
            self.supervisor.send(([rank.poll() for rank in self._ranks], self._escaped))

    def _stop_escaped_child(self) -> None:
        """Freeze the script if a process has begun to load torch without the probe, and so could train unwatched."""
        if self._escaped or time.monotonic() < self._last_search + PARENT_CHECK_SECONDS:
            return
        self._last_search = time.monotonic()
        for process in psutil.Process().children(recursive=True):
            with suppress(OSError, psutil.Error):
                # The map of a process that changes while it is read can come out incomplete, so it is read twice.
                if _has_torch_without_probe(process) and _has_torch_without_probe(process):
                    self._escaped = shlex.join(process.cmdline())
                    _freeze_descendants()

    def _kill(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        descendants = _freeze_descendants()
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=10)


def _has_torch_without_probe(process: psutil.Process) -> bool:
    maps = Path(f"/proc/{process.pid}/maps").read_bytes()
    return TORCH_LIBRARY in maps and PROBE_MARK not in maps


def _freeze_descendants() -> list[psutil.Process]:
    """Stop every descendant where it is, so that none can start another or react to the end of another."""
    frozen: list[psutil.Process] = []
    while running := [each for each in psutil.Process().children(recursive=True) if each not in frozen]:
        for process in running:
            with suppress(psutil.Error):
                process.suspend()
        frozen += running
    return frozen


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)


if __name__ == "__main__":
    Reaper(Connection(int(sys.argv[1]))).serve()
