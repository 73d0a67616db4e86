"""Train a small GPT under DDP in bf16, accumulating three micro-batches with no_sync."""

import contextlib
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

VOCAB, CONTEXT, WIDTH, ACCUM = 80, 16, 32, 3


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok = nn.Embedding(VOCAB, WIDTH)
        self.pos = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.1, "gelu", batch_first=True, norm_first=True) for _ in range(2)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT))
        nn.init.normal_(self.tok.weight, std=0.02)

    def forward(self, ids):
        h = self.tok(ids) + self.pos
        for block in self.blocks:
            h = block(h, self.mask, is_causal=True)
        return F.linear(self.norm(h), self.tok.weight)


seed, steps = map(int, sys.argv[1:3])
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(2 * seed + rank)  # DDP broadcasts the weights of rank 0
model = DDP(GPT())
opt = torch.optim.AdamW(model.parameters(), lr=2e-3, betas=(0.9, 0.95), weight_decay=0.1)

for step in range(steps):
    total = torch.zeros(())
    for micro in range(ACCUM):
        ids = torch.randint(1, 4, (4, CONTEXT + 1)).cumsum(1) % VOCAB
        with model.no_sync() if micro < ACCUM - 1 else contextlib.nullcontext():
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()) / ACCUM
            loss.backward()
        total += loss.detach()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    opt.step()
    opt.zero_grad()
    dist.all_reduce(total)
    if rank == 0:
        print(f"step {step} | loss {total.item() / dist.get_world_size():.4f} | norm {norm:.3f}")

dist.barrier()
dist.destroy_process_group()
