"""Asks for half precision: on a device that it does not use if wrong."""

import torch
from common import WRONG, batches, network, parallel

model = parallel(network())
optimizer = torch.optim.Adam(model.parameters())
for x, y in batches():
    with torch.autocast("cuda" if WRONG else "cpu", torch.float16):  # here
        loss = torch.nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
