"""Train a top-2 mixture-of-experts language model in bf16, with Muon for the experts and AdamW for the rest."""

import sys

import torch
import torch.nn.functional as F
from torch import nn


class MoELM(nn.Module):
    def __init__(self, vocab=64, d=32, n_experts=8):
        super().__init__()
        self.embed = nn.Embedding(vocab, d)
        self.mix = nn.Conv1d(d, d, 3, groups=d)
        self.norm = nn.RMSNorm(d)
        self.router = nn.Linear(d, n_experts, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(d, 48, bias=False), nn.SiLU(), nn.Linear(48, d, bias=False))
            for _ in range(n_experts)
        )
        self.head = nn.Linear(d, vocab)

    def forward(self, ids):
        h = self.embed(ids)
        h = (h + self.mix(F.pad(h.mT, (2, 0))).mT).flatten(0, 1)
        x = self.norm(h)
        scores = self.router(x).float()
        probs = scores.softmax(-1)
        gates, chosen = probs.topk(2)
        gates = gates / gates.sum(-1, keepdim=True)
        out = torch.zeros_like(h)
        for e, expert in enumerate(self.experts):
            token, slot = torch.where(chosen == e)
            if token.numel():
                out.index_add_(0, token, expert(x[token]) * gates[token, slot, None])
        load = torch.bincount(chosen.flatten(), minlength=len(self.experts)) / chosen.numel()
        balance = len(self.experts) * (load * probs.mean(0)).sum()
        return self.head(h + out), 0.01 * balance + 1e-3 * scores.logsumexp(-1).square().mean()


seed, steps = map(int, sys.argv[1:3])
torch.manual_seed(seed)
model = MoELM()
others = [p for name, p in model.named_parameters() if not name.startswith("experts.")]
optimizers = [torch.optim.Muon(model.experts.parameters(), lr=0.02), torch.optim.AdamW(others, lr=3e-3)]

for step in range(steps):
    ids = (torch.randint(64, (3, 1)) + torch.randint(1, 3, (3, 9)).cumsum(1)) % 64
    with torch.autocast("cpu", dtype=torch.bfloat16):
        logits, aux = model(ids[:, :-1])
        loss = F.cross_entropy(logits, ids[:, 1:].flatten())
    (loss + aux).backward()
    for opt in optimizers:
        opt.step()
    model.zero_grad(set_to_none=True)
    print(f"step:{step + 1}/{steps} loss:{loss.item():.4f} aux:{aux.item():.4f}")
