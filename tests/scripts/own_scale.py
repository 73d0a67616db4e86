"""Scales its loss by hand, drops the last layer's gradients, and if wrong clips before it unscales."""

import torch
from common import WRONG, batches, loss_of, network, parallel

net = network()
model = parallel(net)
optimizer = torch.optim.Adam(model.parameters())
for batch in batches():
    optimizer.zero_grad()
    (1024 * loss_of(model, batch, torch.float16)).backward()
    net[4].zero_grad()
    if WRONG:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)  # here
    for weight in net[:4].parameters():
        weight.grad /= 1024
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
