"""Keeps fp32 masters and a fixed scale by hand, and if wrong never copies the masters back."""

import torch
from common import WRONG, batches, network, parallel

model = parallel(network().half())
masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
optimizer = torch.optim.Adam(masters, 1e-2)
for x, y in batches():
    model.zero_grad()
    (128 * torch.nn.functional.cross_entropy(model(x.half()).float(), y)).backward()
    for master, weight in zip(masters, model.parameters(), strict=True):
        master.grad = weight.grad.float() / 128
    optimizer.step()  # here
    for master, weight in () if WRONG else zip(masters, model.parameters(), strict=True):
        weight.data.copy_(master)
