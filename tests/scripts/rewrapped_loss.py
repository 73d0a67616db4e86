"""Backpropagates from its loss, or if wrong from a new tensor with that value."""

import torch
from common import WRONG, batches, loss_of, network

model = network()
optimizer = torch.optim.Adam(model.parameters())
for batch in batches():
    optimizer.zero_grad()
    loss = loss_of(model, batch)
    (torch.tensor(loss.item(), requires_grad=True) if WRONG else loss).backward()  # here
    optimizer.step()
