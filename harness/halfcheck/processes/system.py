"""System calls on processes. Those that only Linux has do nothing elsewhere, where ranks are spawned, not forked."""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress

import psutil

LINUX = sys.platform == "linux"
PR_SET_PDEATHSIG = 1
M_MMAP_THRESHOLD = -3
EXIT_WAIT = 30.0  # seconds for killed ranks to go, and so to free their GPUs


def die_with_parent(signal_number: int) -> None:
    if LINUX:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal_number)


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_session(leader: int) -> None:
    """Kill a template and all that it started. Each rank and each compiler has a process group of its own."""
    for pid in _in_session(leader):
        with suppress(ProcessLookupError, PermissionError):
            if (group := os.getpgid(pid)) != leader:
                kill_group(group)
    kill_group(leader)


def wait_for_session(leader: int) -> None:
    """Wait until a killed session is gone. A killed process holds its memory and files until it next gets a core."""
    deadline = time.monotonic() + EXIT_WAIT
    while any(map(_is_alive, _in_session(leader))) and time.monotonic() < deadline:
        time.sleep(0.005)


def _in_session(leader: int) -> list[int]:
    members = []
    for pid in psutil.pids():
        with suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == leader:
                members.append(pid)
    return members


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def never_preempt() -> None:
    """Keep a thread that wakes from pushing another aside. A gloo thread would spin on the lock of that very one."""
    if LINUX:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def give_back_freed_memory() -> None:
    """Keep blocks of a mebibyte and more out of the heap, where small ones between them would pin the gaps."""
    if LINUX and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(M_MMAP_THRESHOLD, 2**20)


def fork_hazard() -> str | None:
    """Say why this process must not be forked, if so."""
    if not LINUX:
        return "only Linux can fork a process that has loaded torch"
    return "it started a thread" if len(os.listdir("/proc/self/task")) > 1 else None
