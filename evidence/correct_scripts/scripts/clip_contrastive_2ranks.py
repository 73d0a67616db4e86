"""Train two towers with a contrastive loss over features gathered, with their gradients, from both ranks."""

import math
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class GatherWithGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad)
        return grad.chunk(dist.get_world_size())[dist.get_rank()]


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.visual = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.GELU(), nn.Flatten(), nn.Linear(64, 24))
        self.words = nn.Embedding(50, 32)
        self.text = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 24, bias=False))
        self.logit_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def forward(self, images, captions):
        v, t = self.visual(images), self.text(self.words(captions).mean(1))
        return F.normalize(v.float(), dim=-1), F.normalize(t.float(), dim=-1), self.logit_scale.exp()


seed, steps = map(int, sys.argv[1:3])
dist.init_process_group("gloo")
rank, batch = dist.get_rank(), 12
torch.manual_seed(seed)
pictures = torch.randn(50, 3, 8, 8)
model = nn.parallel.DistributedDataParallel(TwoTowers(), gradient_as_bucket_view=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.98), eps=1e-6)
torch.manual_seed(seed * 7 + rank + 1)
targets = torch.arange(batch) + rank * batch

for step in range(steps):
    captions = torch.randint(50, (batch, 4))
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        v, t, scale = model(pictures[captions].mean(1), captions)
    all_v, all_t = GatherWithGrad.apply(v), GatherWithGrad.apply(t)
    loss = (F.cross_entropy(scale * v @ all_t.T, targets) + F.cross_entropy(scale * t @ all_v.T, targets)) / 2
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        model.module.logit_scale.clamp_(0, math.log(100))
    if rank == 0:
        print(f"{step}: contrastive loss {loss.item():.4f}")

dist.barrier()
dist.destroy_process_group()
