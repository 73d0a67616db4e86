"""Starts two ranks of its own with mp.spawn."""

import os

import common
import torch


def train(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    common.RANK = rank
    model = torch.nn.parallel.DistributedDataParallel(common.network())
    optimizer = torch.optim.NAdam(model.parameters())
    for batch in common.batches():
        common.loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (os.path.abspath(f"store{os.getpid()}"),), nprocs=2)
