"""Clips each gradient by hand, to a limit that allows for the scale unless wrong."""

import torch
from common import WRONG, batches, loss_of, network, parallel

model = parallel(network())
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", 4096)
for batch in batches():
    scaler.scale(loss_of(model, batch, torch.float16)).backward()
    for weight in model.parameters():
        limit = 0.1 if WRONG else 0.1 * scaler.get_scale()
        weight.grad *= (limit / weight.grad.norm()).clamp(max=1)
    scaler.step(optimizer)  # here
    scaler.update()
    optimizer.zero_grad()
