"""Enters autocast for each pass, and if wrong also once around the whole loop."""

from contextlib import nullcontext

import torch
from common import WRONG, batches, loss_of, network, parallel

model = parallel(network())
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
with torch.autocast("cpu") if WRONG else nullcontext():
    for batch in batches():
        loss_of(model, batch).backward()
        optimizer.step()  # here
        optimizer.zero_grad()
