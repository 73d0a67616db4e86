"""Train a variational autoencoder in fp16 on a summed loss with an annealed KL weight, skipping overflows."""

import sys

import torch
from torch import nn, optim
from torch.nn import functional as F


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(100, 48)
        self.fc_mu, self.fc_logvar = nn.Linear(48, 6), nn.Linear(48, 6)
        self.decode = nn.Sequential(nn.Linear(6, 48), nn.ReLU(), nn.Linear(48, 100))

    def forward(self, x):
        h = F.relu(self.fc1(x))
        mu, logvar = self.fc_mu(h), self.fc_logvar(h)
        std = torch.exp(0.5 * logvar)
        return self.decode(mu + std * torch.randn_like(std)), mu.float(), logvar.float()


seed, steps = map(int, sys.argv[1:3])
torch.manual_seed(seed)
patterns = torch.rand(6, 100) ** 3
model = VAE()
optimizer = optim.Adamax(model.parameters(), lr=2e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**13)

for batch_idx in range(steps):
    x = torch.bernoulli(patterns[torch.randint(6, (32,))])
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        logits, mu, logvar = model(x)
        bce = F.binary_cross_entropy_with_logits(logits, x, reduction="sum")
        kld = -0.5 * torch.sum(1 + logvar - mu.pow(2) - logvar.exp())
        loss = bce + min(1.0, batch_idx / 5) * kld
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(f"Batch {batch_idx}\tLoss: {loss.item() / len(x):.4f}\tScale: {scaler.get_scale():g}")
