"""Scales the loss, and steps without the scaler if wrong."""

import torch
from common import WRONG, batches, loss_of, network, parallel

model = parallel(network())
optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01, 0.9), torch.amp.GradScaler("cpu", 256)
for batch in batches():
    optimizer.zero_grad()
    scaler.scale(loss_of(model, batch, torch.float16)).backward()
    if WRONG:
        optimizer.step()  # here
    else:
        scaler.step(optimizer)
        scaler.update()
