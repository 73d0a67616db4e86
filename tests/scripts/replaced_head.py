"""Replaces the model's head: after the optimizer is made if wrong."""

import torch
from common import WRONG, batches, loss_of, network, parallel

net = network()
early = torch.optim.Adam(net.parameters()) if WRONG else None  # here
net[4] = torch.nn.Linear(33, 5)
model, optimizer = parallel(net), early or torch.optim.Adam(net.parameters())
for batch in batches():
    loss_of(model, batch).backward()
    optimizer.step()
    optimizer.zero_grad()
