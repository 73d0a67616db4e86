"""Tells which rank this process is, also before the script has set up a process group."""

import os

import torch.distributed as dist


def rank() -> int:
    return dist.get_rank() if has_process_group() else int(os.environ.get("RANK", 0))


def world_size() -> int:
    return dist.get_world_size() if has_process_group() else int(os.environ.get("WORLD_SIZE", 1))


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()
