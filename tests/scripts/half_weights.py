"""Trains bf16 weights after a warm-up: to a rate that rounding swallows if wrong."""

import torch
from common import WRONG, batches, network, parallel

model = parallel(network().bfloat16())
optimizer = torch.optim.AdamW(model.parameters(), 1e-5 if WRONG else 1e-2)  # here
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 1000, 1))
for x, y in batches():
    torch.nn.functional.cross_entropy(model(x.bfloat16()), y).backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
