"""Accumulates over three micro-batches, and clears before each of them if wrong."""

import torch
from common import WRONG, batches, loss_of, network, parallel

model = parallel(network())
optimizer = torch.optim.Adagrad(model.parameters())
for index, batch in enumerate(batches()):
    if WRONG or index % 3 == 0:
        optimizer.zero_grad()
    (loss_of(model, batch) / 3).backward()  # here
    if index % 3 == 2:
        optimizer.step()
