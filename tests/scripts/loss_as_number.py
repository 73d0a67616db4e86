"""Adds a second model's loss: as a Python number if wrong."""

import torch
from common import WRONG, batches, loss_of, network

first, second = network(), network()
optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()])
for batch in batches():
    optimizer.zero_grad()
    other = loss_of(second, batch)
    (loss_of(first, batch) + (other.item() if WRONG else other)).backward()  # here
    optimizer.step()
