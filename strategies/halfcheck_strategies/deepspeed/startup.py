"""Makes DeepSpeed ready to run: the CPU shims, late imports, and its compiled ops."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from filelock import FileLock
from packaging.version import Version

if not torch.cuda.device_count():
    os.environ.setdefault("DS_ACCELERATOR", "cpu")

import deepspeed
from deepspeed.accelerator import get_accelerator

from halfcheck import Job, Unavailable
from halfcheck.cache import cache_folder
from halfcheck_strategies.common import scaled

VERSION = Version(Version(deepspeed.__version__).base_version)
CPU_SHIMS = ("DeepSpeed is told that this CPU has fp16", "DeepSpeed's shared-memory all-reduce is not built")
LATE_IMPORTS = (
    "deepspeed.comm.mori",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.determinism",
    "deepspeed.runtime.quantization.config",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.runtime.zero.stage3",
)


def shim(device: str) -> None:
    """Apply `CPU_SHIMS` if the device is a CPU."""
    if device == "cpu":
        get_accelerator().is_fp16_supported = lambda: True
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # type: ignore[attr-defined]


@functools.cache
def warm_up(device: str) -> None:
    scaled.warm_up_torch(*LATE_IMPORTS)
    shim(device)


def start(job: Job) -> None:
    shim(job.device.type)
    deepspeed.init_distributed(torch.distributed.get_backend())


def build(op: str) -> None:
    """Compile one of DeepSpeed's ops if no earlier run has, and load it unless that would start CUDA."""
    _build(op, torch.cuda.is_initialized())


@functools.cache
def _build(op: str, cuda_started: bool) -> None:
    builder = get_accelerator().create_op_builder(op)
    if deepspeed.git_version_info.installed_ops.get(builder.name):
        return
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # where pip put ninja
    on_gpu = get_accelerator().device_name() == "cuda"
    tools = [os.environ.get("CXX", "c++"), "ninja"]
    if on_gpu and op == "FusedAdamBuilder":
        tools.append(_nvcc())
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        raise Unavailable(f"DeepSpeed's {builder.name} has to be compiled, and {missing[0]} is not installed")
    stack = f"{sys.implementation.cache_tag}-torch{torch.__version__}-deepspeed{deepspeed.__version__}"
    folder = cache_folder() / "ops" / f"{stack}-{get_accelerator().device_name()}"
    folder.mkdir(parents=True, exist_ok=True)
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder)
    # The kernel frees our lock when its holder dies. torch's is a file that a killed build leaves behind.
    with FileLock(folder / "build.lock"):
        for stale in folder.glob("*/lock"):
            stale.unlink()
        if cuda_started or not on_gpu:
            builder.load(verbose=False)
        elif error := _compile_in_subprocess(op):
            raise Unavailable(f"DeepSpeed cannot compile its {builder.name} here: {error}")


def _nvcc() -> str:
    from torch.utils.cpp_extension import CUDA_HOME  # which takes a while to import

    return f"{CUDA_HOME}/bin/nvcc" if CUDA_HOME else "nvcc"


@functools.cache
def _compile_in_subprocess(op: str) -> str | None:
    """Compile in a new process, and return its error if any. Compiling starts CUDA, after which nothing can fork."""
    code = f"from deepspeed.accelerator import get_accelerator; get_accelerator().create_op_builder({op!r}).load()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if done.returncode == 0:
        return None
    lines = done.stderr.splitlines()
    return lines[-1] if lines else f"exit code {done.returncode}"
