"""Train a VQ-VAE in bf16 with a straight-through estimator, restarting codes that go unused."""

import sys
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Config:
    codes: int = 24
    dim: int = 8
    commitment: float = 0.25
    restart_every: int = 3


class VQVAE(nn.Module):
    def __init__(self, cfg: Config):
        super().__init__()
        self.cfg = cfg
        self.encoder = nn.Sequential(nn.Conv1d(1, 16, 4, 2, 1), nn.ELU(), nn.Conv1d(16, cfg.dim, 4, 2, 1))
        self.codebook = nn.Parameter(0.2 * torch.randn(cfg.codes, cfg.dim))
        self.decoder = nn.Sequential(
            nn.ConvTranspose1d(cfg.dim, 16, 4, 2, 1), nn.ELU(), nn.ConvTranspose1d(16, 1, 4, 2, 1)
        )

    def forward(self, wave):
        z = self.encoder(wave).transpose(1, 2)
        distances = z.pow(2).sum(-1, keepdim=True) - 2 * z @ self.codebook.T + self.codebook.pow(2).sum(-1)
        index = distances.argmin(-1)
        q = F.embedding(index, self.codebook)
        vq_loss = F.mse_loss(q, z.detach()) + self.cfg.commitment * F.mse_loss(z, q.detach())
        recon = self.decoder((z + (q - z).detach()).transpose(1, 2))
        return F.l1_loss(recon, wave) + vq_loss, index, z.detach().flatten(0, 1)


seed, steps = map(int, sys.argv[1:3])
torch.manual_seed(seed)
cfg = Config()
model = VQVAE(cfg)
optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
usage = torch.zeros(cfg.codes)

for step in range(1, steps + 1):
    wave = torch.sin(torch.rand(8, 1, 1) * torch.arange(48) + 6 * torch.rand(8, 1, 1))
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss, index, latents = model(wave)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    usage += torch.bincount(index.flatten(), minlength=cfg.codes)
    if step % cfg.restart_every == 0:
        dead = usage == 0
        model.codebook.data[dead] = latents[torch.randint(len(latents), (int(dead.sum()),))].float()
        usage.zero_()
        print(f"step {step}: loss {loss.item():.4f}, restarted {int(dead.sum())} codes")
