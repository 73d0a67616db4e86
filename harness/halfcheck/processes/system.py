"""System calls on processes. Those that only Linux has do nothing elsewhere, where ranks are spawned, not forked."""

import ctypes
import os
import signal
import sys
from contextlib import suppress

import psutil

LINUX = sys.platform == "linux"
PR_SET_PDEATHSIG = 1
M_MMAP_THRESHOLD = -3


def die_with_parent(signal_number: int) -> None:
    if LINUX:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal_number)


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def kill_session(leader: int) -> None:
    """Kill a template and all that it started. Each rank and each compiler has a process group of its own."""
    for pid in psutil.pids():
        with suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == leader and (group := os.getpgid(pid)) != leader:
                kill_group(group)
    kill_group(leader)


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
