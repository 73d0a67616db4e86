"""Steps two optimizers with one scaler, which is updated between them if wrong."""

import torch
from common import WRONG, batches, loss_of, network, parallel

net = network()
model, scaler = parallel(net), torch.amp.GradScaler("cpu", 1024)
body, head = torch.optim.Adam(net[:4].parameters()), torch.optim.SGD(net[4].parameters(), 0.1)
for batch in batches():
    scaler.scale(loss_of(model, batch, torch.float16)).backward()
    scaler.step(body)
    if WRONG:
        scaler.update()
    scaler.step(head)  # here
    scaler.update()
    model.zero_grad()
