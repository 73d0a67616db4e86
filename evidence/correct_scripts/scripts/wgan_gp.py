"""Fit a ring of Gaussians with WGAN-GP in bf16, taking three critic steps for each generator step."""

import math
import sys

import torch
from torch import autograd, nn

CRITIC_ITERS, LAMBDA, BATCH, DIM = 3, 10.0, 64, 48


def mlp(n_in, n_out):
    return nn.Sequential(
        nn.Linear(n_in, DIM), nn.LeakyReLU(0.2), nn.Linear(DIM, DIM), nn.LeakyReLU(0.2), nn.Linear(DIM, n_out)
    )


def sample_ring():
    angle = torch.randint(8, (BATCH,)) * math.pi / 4
    return 2 * torch.stack([angle.cos(), angle.sin()], 1) + 0.05 * torch.randn(BATCH, 2)


def gradient_penalty(critic, real, fake):
    mixed = torch.lerp(real, fake.float(), torch.rand(BATCH, 1)).requires_grad_(True)
    with torch.autocast("cpu", torch.bfloat16):
        scores = critic(mixed)
    (slopes,) = autograd.grad(scores, mixed, torch.ones_like(scores), create_graph=True)
    return (slopes.norm(2, dim=1) - 1).pow(2).mean()


seed, steps = map(int, sys.argv[1:3])
torch.manual_seed(seed)
G, D = mlp(8, 2), mlp(2, 1)
opt_g = torch.optim.Adam(G.parameters(), 1e-3, betas=(0.0, 0.9))
opt_d = torch.optim.Adam(D.parameters(), 1e-3, betas=(0.0, 0.9))
minus_one = torch.tensor(-1.0)

for iteration in range(steps):
    D.requires_grad_(True)
    for _ in range(CRITIC_ITERS):
        real = sample_ring()
        with torch.autocast("cpu", torch.bfloat16):
            with torch.no_grad():
                fake = G(torch.randn(BATCH, 8))
            distance = D(real).float().mean() - D(fake).float().mean()
        opt_d.zero_grad()
        (LAMBDA * gradient_penalty(D, real, fake) - distance).backward()
        opt_d.step()

    D.requires_grad_(False)
    with torch.autocast("cpu", torch.bfloat16):
        score = D(G(torch.randn(BATCH, 8))).float().mean()
    opt_g.zero_grad()
    score.backward(minus_one)
    opt_g.step()
    print(f"iter {iteration}\twasserstein {distance.item():.4f}")
