"""Divides the gradients by a count that equals the first scale, or if wrong by the scale itself."""

import torch
from common import WRONG, batches, loss_of, network, parallel

model = parallel(network())
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", 4096)
for batch in batches():
    scaler.scale(loss_of(model, batch, torch.float16)).backward()
    for weight in model.parameters():
        weight.grad /= scaler.get_scale() if WRONG else 4096
    scaler.step(optimizer)  # here
    scaler.update()
    optimizer.zero_grad()
