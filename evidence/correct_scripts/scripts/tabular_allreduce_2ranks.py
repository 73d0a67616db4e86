"""Fit a tabular regressor in fp32 on two ranks with unequal batches, summing the gradients by hand."""

import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn


def average_gradients(model, local_rows):
    # Each rank holds the gradient of a summed loss; the row count travels in the same message.
    grads = [p.grad for p in model.parameters()]
    flat = torch.cat([g.reshape(-1) for g in grads] + [torch.tensor([float(local_rows)])])
    dist.all_reduce(flat, op=dist.ReduceOp.SUM)
    mean = flat[:-1] / flat[-1]
    for g, piece in zip(grads, mean.split([g.numel() for g in grads]), strict=True):
        g.copy_(piece.view_as(g))


def run(seed, steps):
    rank = dist.get_rank()
    torch.manual_seed(seed + rank)
    rng = np.random.default_rng([seed, rank])
    model = nn.Sequential(nn.Linear(12, 48), nn.PReLU(), nn.Linear(48, 48), nn.ELU(), nn.Linear(48, 1))
    for p in model.parameters():
        dist.broadcast(p.data, src=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    criterion = nn.HuberLoss(reduction="sum")

    for i in range(steps):
        rows = int(rng.integers(10, 40))
        x = rng.normal(size=(rows, 12))
        y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] + 0.5 * x[:, 3]
        optimizer.zero_grad(set_to_none=False)
        loss = criterion(model(torch.from_numpy(x).float()).squeeze(1), torch.from_numpy(y).float())
        loss.backward()
        average_gradients(model, rows)
        optimizer.step()
        print(f"rank {rank}, iteration {i}: {loss.item() / rows:.4f}")


if __name__ == "__main__":
    seed, steps = map(int, sys.argv[1:3])
    dist.init_process_group("gloo")
    run(seed, steps)
    dist.barrier()
    dist.destroy_process_group()
