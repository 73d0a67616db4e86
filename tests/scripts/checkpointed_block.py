"""Checkpoints a block whose input needs no gradient: in the reentrant way if wrong."""

import torch
from common import WRONG, batches, loss_of, network, parallel
from torch.utils.checkpoint import checkpoint


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x):
        hidden = checkpoint(self.net[:3], x, use_reentrant=WRONG)
        return self.net[4](checkpoint(self.net[3], hidden + self.net[3].bias, use_reentrant=True))


model = Model()
wrapped = parallel(model, static_graph=True)
optimizer = torch.optim.Adam(model.parameters())
for batch in batches():
    loss_of(wrapped, batch).backward()  # here
    optimizer.step()
    optimizer.zero_grad()
