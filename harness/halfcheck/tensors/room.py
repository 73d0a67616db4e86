"""Measures the memory and the disk space that are free for copies of tensors."""

import ctypes
import platform
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from halfcheck.errors import NoReference

GIB = 2**30
# The suite's temporary files hold this many bytes for each trainable parameter under Adam.
FILE_BYTES = 48
NO_FAULT = "which is no fault of the training code. Try shorter or fewer rows in each micro-batch, or fewer layers"


def free_memory() -> int:
    free = psutil.virtual_memory().available
    try:
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no container, or one without a limit
        return free


def free_memory_on(device: torch.device) -> int:
    """Return the bytes that this process could still take on a device, those in torch's own cache included."""
    if device.type != "cuda":
        return free_memory()
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def return_freed_memory() -> None:
    """Have glibc hand back what has been freed. It would keep that for one thread, in pieces that no tensor fits."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: BaseException) -> bool:
    is_from_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return is_from_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def needed_for(purpose: str) -> Iterator[None]:
    """Turn a lack of memory in halfcheck's own work into `NoReference`, so that nobody takes it for the script's."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise NoReference(f"halfcheck ran out of memory for {purpose}, {NO_FAULT}") from error
        raise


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
