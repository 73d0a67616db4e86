"""Feeds features to its head: detached if wrong."""

import torch
from common import WRONG, batches, loss_of, network, parallel


class Model(torch.nn.Sequential):
    def forward(self, x):
        features = self[0](x)
        return self[1](features.detach() if WRONG else features)  # here


model = parallel(Model(torch.nn.Linear(9, 9), network()), find_unused_parameters=True)
optimizer = torch.optim.Adam(model.parameters())
for batch in batches():
    loss_of(model, batch).backward()
    optimizer.step()
    optimizer.zero_grad()
