"""Makes every choice that is its author's to make, none of which is a fault."""

import torch
from common import batches, network, parallel

net, teacher = network(), network()
net[1].unused = torch.nn.Linear(3, 3)
model = parallel(net, find_unused_parameters=True)
optimizer = torch.optim.SGD(net[1:].parameters(), 1e-3)
for index, (x, y) in enumerate(batches()):
    with torch.autocast("cpu"):
        with torch.no_grad():
            hard = teacher(x).argmax(-1)
        loss = torch.nn.functional.cross_entropy(model(x), torch.where(y > 2, y, hard), reduction="sum")
    (0.3 * loss).backward()
    if index % 2:
        optimizer.step()
        optimizer.zero_grad()
