"""Adds a penalty to the loss: after scaling it if wrong."""

import torch
from common import WRONG, batches, loss_of, network, parallel

net = network()
model = parallel(net)
optimizer, scaler = torch.optim.Adam(model.parameters(), fused=True), torch.amp.GradScaler("cpu", 1024)
for batch in batches():
    loss, penalty = loss_of(model, batch, torch.float16), 0.1 * net[0].weight.square().sum()
    (scaler.scale(loss) + penalty if WRONG else scaler.scale(loss + penalty)).backward()  # here
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
