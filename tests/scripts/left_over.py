"""Clears the gradients after each step: only the first layer's if wrong."""

import torch
from common import WRONG, batches, loss_of, network, parallel

net = network()
model = parallel(net)
optimizer = torch.optim.RMSprop(model.parameters(), 1e-3)
for batch in batches():
    loss_of(model, batch).backward()  # here
    optimizer.step()
    (net[0] if WRONG else net).zero_grad(set_to_none=False)
