"""Clips an FSDP1 model: with the function for whole gradients if wrong."""

import torch
from common import WRONG, batches, join_ranks, loss_of, network
from torch.distributed.fsdp import FullyShardedDataParallel

join_ranks()
model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
optimizer = torch.optim.Adam(model.parameters())
for batch in batches():
    loss_of(model, batch).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) if WRONG else model.clip_grad_norm_(0.1)  # here
    optimizer.step()
    optimizer.zero_grad()
