"""Trains a copy of its model, with an optimizer for the original if wrong."""

import copy

import torch
from common import WRONG, batches, loss_of, network, parallel

original = network()
model = parallel(copy.deepcopy(original))
optimizer = torch.optim.Adam((original if WRONG else model).parameters())  # here
for batch in batches():
    loss_of(model, batch).backward()
    optimizer.step()
    model.zero_grad()
