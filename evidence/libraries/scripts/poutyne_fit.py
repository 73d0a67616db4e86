"""Poutyne fits an LSTM with two batches to a step."""

import poutyne
import torch
from torch import nn


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 16, batch_first=True)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


poutyne.set_seeds(0)
x, network = torch.randn(512, 6, 4), Reader()
model = poutyne.Model(network, "adam", "cross_entropy", batch_metrics=["accuracy"])
model.fit(x, x.sum(1).argmax(1), batch_size=8, batches_per_step=2, epochs=1, verbose=False)
