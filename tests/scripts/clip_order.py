"""Clips under a GradScaler: before unscaling if wrong."""

import torch
from common import WRONG, batches, loss_of, network, parallel

model = parallel(network())
optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", 1024)
for batch in batches():
    scaler.scale(loss_of(model, batch, torch.float16)).backward()
    if not WRONG:
        scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)  # here
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
