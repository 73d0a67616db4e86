"""Train a character GPT in fp16 with loss scaling, accumulation, fused AdamW and a cosine rate set by hand."""

import math
import sys

import torch
import torch.nn as nn
from torch.nn import functional as F

seed, steps = map(int, sys.argv[1:3])
torch.manual_seed(seed)
block_size, n_embd, n_head, accum = 24, 32, 4, 2
text = " ".join(f"{a} plus {b} is {a + b}." for a in range(20) for b in range(20))
chars = sorted(set(text))
data = torch.tensor([chars.index(c) for c in text])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln, self.qkv, self.proj = nn.LayerNorm(n_embd), nn.Linear(n_embd, 3 * n_embd), nn.Linear(n_embd, n_embd)
        self.mlp = nn.Sequential(nn.LayerNorm(n_embd), nn.Linear(n_embd, 128), nn.GELU(), nn.Linear(128, n_embd))

    def forward(self, x):
        B, T, C = x.shape
        q, k, v = self.qkv(self.ln(x)).view(B, T, 3, n_head, C // n_head).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1 if self.training else 0.0)
        x = x + self.proj(y.transpose(1, 2).reshape(B, T, C))
        return x + self.mlp(x)


wte, wpe = nn.Embedding(len(chars), n_embd), nn.Embedding(block_size, n_embd)
body = nn.Sequential(Block(), Block(), nn.LayerNorm(n_embd), nn.Linear(n_embd, len(chars), bias=False))
model = nn.ModuleList([wte, wpe, body])
groups = [
    {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
scaler = torch.amp.GradScaler("cpu")


def batch_loss(split):
    window = split[torch.randint(len(split) - block_size, (8, 1)) + torch.arange(block_size + 1)]
    with torch.autocast("cpu", dtype=torch.float16):
        logits = body(wte(window[:, :-1]) + wpe(torch.arange(block_size)))
        return F.cross_entropy(logits.transpose(1, 2), window[:, 1:])


for it in range(steps):
    for group in optimizer.param_groups:
        group["lr"] = 3e-3 * min(1, (it + 1) / 3) * (0.55 + 0.45 * math.cos(math.pi * it / steps))
    if it % 2 == 0:
        model.eval()
        with torch.no_grad():
            print(f"iter {it}: val loss {batch_loss(data[-600:]):.4f}")
        model.train()
    for _ in range(accum):
        scaler.scale(batch_loss(data[:-600]) / accum).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
