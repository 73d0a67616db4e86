"""What the test scripts share. Each takes words as arguments, such as `wrong`, and runs on any number of ranks."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

WORDS = set(sys.argv[1:])
WRONG = "wrong" in WORDS
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)


def network():
    """Return a model whose sizes two ranks do not divide."""
    return nn.Sequential(nn.Linear(9, 33), nn.GELU(), nn.Dropout(0.1), nn.LayerNorm(33), nn.Linear(33, 5))


def join_ranks():
    if not dist.is_initialized():
        dist.init_process_group("gloo")


def parallel(model, **settings):
    if RANKS == 1:
        return model
    join_ranks()
    return nn.parallel.DistributedDataParallel(model, **settings)


def batches(count=64):
    generator = torch.Generator().manual_seed(RANK)
    for _ in range(count):
        yield torch.randn(8, 9, generator=generator), torch.randint(5, (8,), generator=generator)


def loss_of(model, batch, dtype=torch.bfloat16):
    with torch.autocast("cpu", dtype):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


def start_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed("gloo")
    return deepspeed
