"""Holds everything that differs between running on the CPU and on CUDA."""

import os
import shutil
import subprocess
from contextlib import AbstractContextManager, nullcontext

import torch
from filelock import FileLock

from halfcheck.cache import cache_folder
from halfcheck.errors import BadInput
from halfcheck.processes.messages import RankPosition

# Asks the driver's management library instead of CUDA, which cannot be used again after a fork.
NO_CUDA_INIT = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
# NVIDIA's libraries obey this, whatever a workload asks of torch.
NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0"}
DEFAULT_RANKS = 2


def gpu_count() -> int:
    return torch.cuda.device_count()  # makes no context


def is_emulated(device: str) -> bool:
    """Tell whether the device is CUDA in a build of torch that has none, as under ci/emulate-cuda."""
    return device == "cuda" and not (torch.version.cuda or torch.version.hip)


def not_tested(device: str) -> list[str]:
    return ["a real GPU: CUDA was emulated on the CPU"] if is_emulated(device) else []


def choose(device: str | None) -> str:
    """Return the device that was asked for, or else the best one."""
    if device == "cuda" and not gpu_count():
        fix = "check the driver and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "install a CUDA build of torch"
        raise BadInput(f"--device cuda: torch {torch.__version__} finds no GPU; {fix}, or pass --device cpu")
    return device or ("cuda" if gpu_count() else "cpu")


def share(device: str, ranks: int, worker: int) -> list[str]:
    """Return the GPUs for this many ranks of one xdist worker. Workers get different ones while there are enough."""
    if device == "cpu":
        return []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = listed.split(",")[: gpu_count()] if listed else [str(index) for index in range(gpu_count())]
    first = worker % max(len(gpus) // ranks, 1) * ranks
    return gpus[first : first + ranks]


def with_gpu(position: RankPosition, gpus: list[str]) -> RankPosition:
    """Return the position as it is, unless there are more ranks than GPUs.

    Frameworks take the local rank for the index of the GPU. So each rank then becomes a node with a single GPU.
    """
    if not 0 < len(gpus) < position.local_size:
        return position
    return RankPosition(position.rank, 0, 1, node=position.rank, gpu=gpus[position.local_rank % len(gpus)].strip())


def backend(device: str, sharing: bool) -> str:
    """Return the backend of the process group. Ranks that share a GPU need gloo, since NCCL takes one from each."""
    if device == "cpu":
        return "gloo"
    if sharing:
        return "cpu:gloo,cuda:gloo"  # beside a plain "gloo", FSDP2 would make an NCCL group of its own
    return "nccl"


def gpu_lock(gpus: list[str]) -> AbstractContextManager[object]:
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
    return NO_CUDA_INIT | NO_TF32 | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {})


def enter(device: str, local_rank: int, only_gpu: str | None = None) -> torch.device:
    """Make this process a rank on its device."""
    if device == "cpu":
        return torch.device("cpu")
    if only_gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = only_gpu
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def fork_hazard() -> str | None:
    """Say why CUDA forbids forking this process, if it does."""
    return "it made a CUDA context" if torch.cuda.is_initialized() else None


def describe(device: str, sharing: bool = False) -> str:
    """Name the hardware, and what ranks on it talk through. On CUDA, this makes a context."""
    if device == "cpu":
        return f"cpu ({torch.backends.cpu.get_cpu_capability()})"
    if device != "cuda":  # a script may train on any device
        return device
    names = " and ".join(dict.fromkeys(torch.cuda.get_device_name(index) for index in range(gpu_count())))
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else "missing"
    link = f"NCCL {nccl}"
    if sharing:
        link += "; the ranks share GPUs, and so talk through gloo"
    parts = ["emulated on the CPU"] if is_emulated(device) else [f"driver {_driver()}", f"CUDA {torch.version.cuda}"]
    return f"cuda ({', '.join([names, *parts, link])})"


def _driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True) if shutil.which(query[0]) else None
    return done.stdout.partition("\n")[0] if done and not done.returncode else "unknown"
