"""Puts gloo behind the name NCCL. Like NCCL, it takes only CUDA tensors, and only one rank from each GPU."""

import os
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import constants, distributed_c10d

TIMEOUT = timedelta(minutes=10)  # torch's default for NCCL


class AnyGloo(type):
    """torch checks that what it has made is an NCCL backend, so every gloo backend passes for one."""

    def __instancecheck__(cls, backend):
        return isinstance(backend, dist.ProcessGroupGloo)


class ProcessGroupNCCL(metaclass=AnyGloo):
    """torch registers this backend for CUDA alone, and so itself refuses a CPU tensor."""

    Options = SimpleNamespace

    def __new__(cls, store, rank, size, options):
        # A rank that sees several GPUs may still choose its own, since NCCL connects only at the first call.
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        if gpu.isdigit() and store.add(f"ranks on GPU {gpu}", 1) > 1:
            raise dist.DistBackendError("NCCL error: Duplicate GPU detected")
        return dist.ProcessGroupGloo(store, rank, size, timeout=options._timeout)


def install():
    dist.ProcessGroupNCCL = distributed_c10d.ProcessGroupNCCL = ProcessGroupNCCL
    distributed_c10d._NCCL_AVAILABLE = True
    constants.default_pg_nccl_timeout = distributed_c10d.default_pg_nccl_timeout = TIMEOUT
    torch.cuda.nccl.version = lambda: (2, 29, 0)
    dist.Logger.set_runtime_stats_and_log = lambda _: None  # DDP would time its steps with CUDA events
