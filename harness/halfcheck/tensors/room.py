"""Measures the memory and the disk space that are free for copies of tensors."""

import shutil
import tempfile
from pathlib import Path

import psutil

GIB = 2**30
# The temporary files hold this many bytes for each trainable parameter under Adam.
FILE_BYTES = 48


def free_memory() -> int:
    free = psutil.virtual_memory().available
    try:
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no container, or one without a limit
        return free


def free_room() -> int:
    """Return the bytes that are free in the folder for temporary files."""
    return shutil.disk_usage(tempfile.gettempdir()).free


def files_take_memory() -> bool:
    """Tell whether the folder for temporary files is a file system in memory."""
    folder = Path(tempfile.gettempdir()).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    if not mounts:
        return False
    # Of two mounts at the same point, the later hides the earlier.
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint))
    return innermost.fstype == "tmpfs"
