"""Unscales by the scaler, and if wrong steps without it, which only an overflow shows."""

import torch
from common import WRONG, batches, loss_of, network, parallel

model = parallel(network())
optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", 256)
for batch in batches():
    optimizer.zero_grad()
    scaler.scale(loss_of(model, batch, torch.float16)).backward()
    scaler.unscale_(optimizer)
    optimizer.step() if WRONG else scaler.step(optimizer)  # here
    scaler.update()
