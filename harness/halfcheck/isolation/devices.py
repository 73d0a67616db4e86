"""All that differs between CPU and CUDA."""

import os
from contextlib import AbstractContextManager, nullcontext

import torch
from filelock import FileLock

from halfcheck.cache import cache_folder
from halfcheck.errors import BadInput

BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
# Asks the driver's management library instead of CUDA, which cannot be used again after a fork.
NO_CUDA_INIT = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


def gpu_count() -> int:
    return torch.cuda.device_count()  # makes no context


def choose(device: str | None, local_ranks: int | None) -> tuple[str, int]:
    """Return the device and the number of ranks on this machine, with the defaults filled in."""
    gpus = gpu_count()
    device = device or ("cuda" if gpus else "cpu")
    if device == "cuda" and not gpus:
        fix = "check the driver and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "install a CUDA build of torch"
        raise BadInput(f"--device cuda: torch {torch.__version__} finds no GPU; {fix}, or pass --device cpu")
    local_ranks = local_ranks or (1 if device == "cuda" and gpus == 1 else 2)
    if device == "cuda" and local_ranks > gpus:
        raise BadInput(f"{local_ranks} ranks need a GPU each, and this machine has {gpus}; use fewer ranks")
    return device, local_ranks


def share(device: str, ranks: int, worker: int) -> list[str]:
    """Return the GPUs of one xdist worker. Workers get different ones for as long as there are enough."""
    if device == "cpu":
        return []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = listed.split(",")[: gpu_count()] if listed else [str(index) for index in range(gpu_count())]
    first = worker % (len(gpus) // ranks) * ranks
    return gpus[first : first + ranks]


def turn(gpus: list[str]) -> AbstractContextManager[object]:
    """Return the lock to hold during a case, so that workers with the same GPUs take turns."""
    if not gpus:
        return nullcontext()
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / f"gpu-{gpus[0].replace('/', '-')}.lock")


def environment(device: str, gpus: list[str]) -> dict[str, str]:
    """Return the variables for child processes. On CPU they see no GPU, so that no framework picks one."""
    if device == "cpu":
        return {"CUDA_VISIBLE_DEVICES": ""}
    return NO_CUDA_INIT | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})


def enter(device: str, local_rank: int) -> torch.device:
    """Make this process a rank on its device."""
    if device == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(local_rank)
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda", local_rank)


def fork_hazard() -> str | None:
    """Say why this process must not be forked, if so."""
    if torch.cuda.is_initialized():
        return "it made a CUDA context"
    return "it started a thread" if len(os.listdir("/proc/self/task")) > 1 else None


def describe(device: str) -> str:
    return f"cpu ({torch.backends.cpu.get_cpu_capability()})" if device == "cpu" else f"cuda {torch.version.cuda}"
