"""Train a DDPM in bf16 with a zero-initialised output layer, and sample from a moving average of its weights."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

T = 10
betas = torch.linspace(0.01, 0.6, T)
alpha_bar = (1 - betas).cumprod(0)


class EpsNet(nn.Module):
    def __init__(self, ch=16):
        super().__init__()
        self.register_buffer("freqs", 100 ** -torch.linspace(0, 1, 8))
        self.time = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 2 * ch))
        self.conv_in, self.norm = nn.Conv2d(1, ch, 3, padding=1), nn.GroupNorm(4, ch)
        self.mid = nn.Sequential(nn.SiLU(), nn.Dropout(0.1), nn.Conv2d(ch, ch, 3, padding=1))
        self.conv_out = nn.Conv2d(ch, 1, 3, padding=1)
        nn.init.zeros_(self.conv_out.weight)
        nn.init.zeros_(self.conv_out.bias)

    def forward(self, x, t):
        phase = t[:, None] * self.freqs
        scale, shift = self.time(torch.cat([phase.sin(), phase.cos()], -1))[..., None, None].chunk(2, 1)
        h = self.conv_in(x)
        return self.conv_out(F.silu(h + self.mid(self.norm(h) * (1 + scale) + shift)))


@torch.no_grad()
def sample(net, n):
    x = torch.randn(n, 1, 8, 8)
    for t in reversed(range(T)):
        x = (x - betas[t] / (1 - alpha_bar[t]).sqrt() * net(x, torch.full((n,), t))) / (1 - betas[t]).sqrt()
        if t:
            x += betas[t].sqrt() * torch.randn_like(x)
    return x


seed, steps = map(int, sys.argv[1:3])
torch.manual_seed(seed)
net = EpsNet()
ema = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.99)).eval()
optim = torch.optim.Adam(net.parameters(), lr=2e-3, fused=True)

for step in range(1, steps + 1):
    x0 = F.interpolate(torch.rand(12, 1, 2, 2) * 2 - 1, scale_factor=4)
    t, eps = torch.randint(T, (12,)), torch.randn_like(x0)
    a = alpha_bar[t].view(-1, 1, 1, 1)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = F.mse_loss(net(a.sqrt() * x0 + (1 - a).sqrt() * eps, t), eps)
    optim.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    optim.step()
    ema.update_parameters(net)
    if step % 3 == 0:
        print(f"step {step}: loss {loss.item():.4f}, sample std {sample(ema, 2).std():.3f}")
