"""The reaper is the parent process of a script's ranks. It starts them, and in the end kills all that they started.

Linux hands the reaper every descendant whose own parent has ended, so neither an orphan nor a process in a new session
gets away. That takes a process of its own: halfcheck's caller has other children, and may be killed without warning.

The file runs as a program and imports nothing from halfcheck, since that would import torch.
"""

import ctypes
import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

import psutil

EXIT_CODES = "exit codes"
FREEZE = "freeze"
KILL = "kill"

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
PARENT_CHECK_SECONDS = 0.2


class Reaper:
    def __init__(self, supervisor: Connection) -> None:
        self.supervisor = supervisor
        self._parent = os.getppid()
        self._ranks: list[subprocess.Popen[bytes]] = []

    def serve(self) -> None:
        """Start the script, and kill it once the supervisor says so or is gone."""
        _prctl(PR_SET_CHILD_SUBREAPER, 1)
        try:
            with suppress(EOFError, ConnectionError):
                arguments, environments, cwd = self.supervisor.recv()
                for environment in environments:
                    self._ranks.append(self.start_rank(arguments, environment, cwd))
                signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
                self._answer_requests()
        finally:
            self._kill()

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
            if not self.supervisor.poll(PARENT_CHECK_SECONDS):
                continue
            request = self.supervisor.recv()
            if request == KILL:
                return
            if request == FREEZE:
                _freeze_descendants()
            self.supervisor.send([rank.poll() for rank in self._ranks])

    def _kill(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        descendants = _freeze_descendants()
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=10)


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
