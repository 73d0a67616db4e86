"""Makes its scaler once, or on every step if wrong."""

import torch
from common import WRONG, batches, loss_of, network, parallel

model = parallel(network())
optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", 1024)
for batch in batches():
    if WRONG:
        scaler = torch.amp.GradScaler("cpu", 1024)
    scaler.scale(loss_of(model, batch, torch.float16)).backward()
    scaler.step(optimizer)  # here
    scaler.update()
    optimizer.zero_grad()
