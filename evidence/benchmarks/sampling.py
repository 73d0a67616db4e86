"""Runs a command, and samples the memory and the temporary files of all its processes."""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

EVERY = 0.1  # seconds


def peaks(
    command: list[str], group_of: Callable[[int, psutil.Process], str], **variables: str
) -> tuple[int, Counter[str]]:
    """Return the exit code, and in bytes the peak of "files" and of each group's resident memory.

    `group_of` is given a process and its depth below the command's. Pages that processes share count for each.
    """
    run, most = psutil.Popen([sys.executable, *command], env=os.environ | variables), Counter[str]()
    while run.poll() is None:
        now, files = Counter[str](), {}
        with suppress(psutil.Error):
            for process in (run, *run.children(recursive=True)):
                with suppress(psutil.Error, OSError):
                    depth = 0 if process is run else 1 + process.parents().index(run)
                    now[group_of(depth, process)] += process.memory_info().rss
                    files |= _nameless_files(process.pid)
        most |= now + Counter(files=sum(files.values()))
        time.sleep(EVERY)
    return run.returncode, most


def _nameless_files(pid: int) -> dict[int, int]:
    found = {}
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            if not (status := path.stat()).st_nlink:
                found[status.st_ino] = 512 * status.st_blocks
    return found
