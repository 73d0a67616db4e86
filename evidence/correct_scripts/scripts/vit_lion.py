"""Train a vision transformer with pure bf16 weights, mixup and a hand-written Lion optimizer."""

import sys

import torch
import torch.nn.functional as F
from torch import nn


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr, betas=(0.9, 0.99)):
        super().__init__(params, dict(lr=lr, betas=betas))

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            b1, b2 = group["betas"]
            for p in group["params"]:
                if p.grad is None:
                    continue
                if not self.state[p]:
                    self.state[p]["momentum"] = torch.zeros_like(p, dtype=torch.float32)
                self.state[p]["momentum"] = self.state[p]["momentum"].float()  # loading casts it to bf16
                m, g = self.state[p]["momentum"], p.grad.float()
                p.add_(m.lerp(g, 1 - b1).sign_(), alpha=-group["lr"])
                m.lerp_(g, 1 - b2)


class ViT(nn.Module):
    def __init__(self, dim=32):
        super().__init__()
        self.patchify = nn.Conv2d(3, dim, 4, 4)
        self.cls = nn.Parameter(torch.zeros(1, 1, dim))
        self.pos = nn.Parameter(0.02 * torch.randn(1, 17, dim))
        layer = nn.TransformerEncoderLayer(dim, 4, 64, 0.0, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(dim), enable_nested_tensor=False)
        self.head = nn.Linear(dim, 10)

    def forward(self, x):
        x = torch.cat([self.cls.expand(len(x), -1, -1), self.patchify(x).flatten(2).transpose(1, 2)], 1)
        return self.head(self.encoder(x + self.pos)[:, 0])


seed, steps = map(int, sys.argv[1:3])
torch.manual_seed(seed)
templates = torch.randn(10, 3, 16, 16)
model = ViT().bfloat16()
opt = Lion(model.parameters(), lr=2**-7)  # one bf16 spacing at 1, so that the norms' gains move too

for step in range(steps):
    y = torch.randint(10, (16,))
    x = templates[y] + torch.randn(16, 3, 16, 16)
    lam = torch.distributions.Beta(0.8, 0.8).sample().item()
    logits = model((lam * x + (1 - lam) * x.flip(0)).bfloat16()).float()
    loss = lam * F.cross_entropy(logits, y) + (1 - lam) * F.cross_entropy(logits, y.flip(0))
    loss.backward()
    opt.step()
    opt.zero_grad()
    print(step, round(loss.item(), 4))
