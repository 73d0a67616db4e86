"""Learn a flow from noise to a spiral with fp16 weights, fp32 master copies and a loss scale kept by hand."""

import sys

import torch
from torch import nn


def spiral(n):
    r = torch.rand(n, 1)
    return 2 * r * torch.cat([torch.cos(9 * r), torch.sin(9 * r)], 1) + 0.03 * torch.randn(n, 2)


seed, steps = map(int, sys.argv[1:3])
torch.manual_seed(seed)
field = nn.Sequential(nn.Linear(3, 64), nn.SELU(), nn.Linear(64, 64), nn.SELU(), nn.Linear(64, 2))
masters = [nn.Parameter(p.detach().clone()) for p in field.parameters()]
field.half()
opt = torch.optim.RAdam(masters, lr=3e-3)
log_scale = 12.0

for k in range(steps):
    x0, x1, t = torch.randn(96, 2), spiral(96), torch.randn(96, 1).sigmoid()
    velocity = field(torch.cat([(1 - t) * x0 + t * x1, t], 1).half())
    loss = (velocity.float() - (x1 - x0)).square().mean()
    field.zero_grad()
    (loss * 2**log_scale).backward()

    if not all(p.grad.isfinite().all() for p in field.parameters()):
        log_scale -= 1
        print(f"overflow, log scale is now {log_scale}")
        continue
    for master, p in zip(masters, field.parameters(), strict=True):
        master.grad = p.grad.float() / 2**log_scale
    opt.step()
    with torch.no_grad():
        for master, p in zip(masters, field.parameters(), strict=True):
            p.copy_(master)
    log_scale += 1e-3
    print(f"{k:4d}  loss {loss.item():.4f}")
