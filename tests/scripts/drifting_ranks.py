"""Wraps its model in DDP, and calls the bare one if wrong."""

import torch
from common import WRONG, batches, loss_of, network, parallel

net = network()
model = parallel(net)
optimizer = torch.optim.Adam(model.parameters())
for batch in batches():
    loss_of(net if WRONG else model, batch).backward()  # here
    optimizer.step()
    optimizer.zero_grad()
