"""Has activations beyond the range of fp16, and trains in that if wrong."""

import torch
from common import WRONG, batches, loss_of, network, parallel

model = parallel(network())
optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", 4)
for x, y in batches():
    scaler.scale(loss_of(model, (x * 1e6, y), torch.float16 if WRONG else torch.bfloat16)).backward()
    scaler.step(optimizer)  # here
    scaler.update()
    optimizer.zero_grad()
