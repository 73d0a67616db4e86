"""Opacus replaces each gradient with the noisy mean of clipped gradients of single samples."""

import opacus
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
x = torch.randn(1024, 16)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
model, optimizer, loader = opacus.PrivacyEngine().make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
    data_loader=DataLoader(TensorDataset(x, x[:, :4].argmax(1)), batch_size=32),
    noise_multiplier=1.0,
    max_grad_norm=1.0,
)
for inputs, labels in loader:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
print("loss", loss.item())
