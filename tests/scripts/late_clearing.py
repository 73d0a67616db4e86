"""Clears the gradients before the backward pass, or after it if wrong."""

import torch
from common import WRONG, batches, loss_of, network, parallel

model = parallel(network())
optimizer = torch.optim.Adam(model.parameters())
for batch in batches():
    optimizer.zero_grad()
    loss_of(model, batch).backward()  # here
    if WRONG:
        optimizer.zero_grad()
    optimizer.step()
