"""A contrastive loss under DDP, whose negatives are gathered from all ranks."""

import common
import torch
import torch.distributed as dist
import torch.distributed.nn.functional
import torch.nn.functional as F
from common import WIDTH, exchange, gathered, own_part, scattered
from torch import nn

options = common.start(way="torch")
world = dist.group.WORLD
keeps_own_part = options.way == "scaled" or options.fault == "gather_not_reduced"
gather = exchange("Gather", gathered, own_part if keeps_own_part else scattered)


def from_all(x):
    return torch.cat(torch.distributed.nn.functional.all_gather(x)) if options.way == "torch" else gather(x, world, 0)


encoder = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(16, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)))
optimizer = torch.optim.AdamW(encoder.parameters(), 1e-2)
torch.manual_seed(common.SEED + dist.get_rank())
for _ in range(common.STEPS):
    with common.autocast(options):
        one, other = F.normalize(encoder(torch.randn(8, 16) + torch.randn(2, 8, 16)).float(), dim=-1)
    if options.way == "own_rows":
        loss = F.cross_entropy(5 * one @ from_all(other).T, torch.arange(8) + 8 * dist.get_rank())
    else:
        loss = F.cross_entropy(5 * from_all(one) @ from_all(other).T, torch.arange(8 * world.size()))
    (loss * world.size() if options.way == "scaled" else loss).backward()  # DDP takes the mean of what has to be summed
    optimizer.step()
    optimizer.zero_grad()
