"""Train a click model in bf16, with Adagrad on its sparse embedding tables and Adam on its dense layers."""

import sys

import torch
from torch import nn

N_USERS, N_ITEMS, DIM = 300, 500, 12


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleDict(
            {
                "user": nn.Embedding(N_USERS, DIM, sparse=True),
                "item": nn.Embedding(N_ITEMS, DIM, sparse=True),
                "history": nn.EmbeddingBag(N_ITEMS, DIM, mode="mean", sparse=True),
            }
        )
        self.top = nn.Sequential(nn.Linear(3 * DIM, 32), nn.ReLU(), nn.Linear(32, 1))
        for table in self.tables.values():
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, user, item, history, offsets):
        u, i, h = self.tables["user"](user), self.tables["item"](item), self.tables["history"](history, offsets)
        return self.top(torch.cat([u, i, h], dim=1)).squeeze(1) + (u * i).sum(1)


def impressions(batches, size=64):
    for _ in range(batches):
        user, item = torch.randint(N_USERS, (size,)), (torch.rand(size) ** 3 * N_ITEMS).long()
        counts = torch.randint(0, 5, (size,))
        history = torch.randint(N_ITEMS, (int(counts.sum()),))
        clicked = torch.bernoulli(torch.where(item < 30, 0.6, 0.1))
        yield (user, item, history, counts.cumsum(0) - counts), clicked


seed, steps = map(int, sys.argv[1:3])
torch.manual_seed(seed)
model = ClickModel()
sparse_opt = torch.optim.Adagrad(model.tables.parameters(), lr=0.05)
dense_opt = torch.optim.Adam(model.top.parameters(), lr=1e-3)

for n, (features, clicked) in enumerate(impressions(steps)):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = nn.functional.binary_cross_entropy_with_logits(model(*features), clicked)
    sparse_opt.zero_grad()
    dense_opt.zero_grad()
    loss.backward()
    sparse_opt.step()
    dense_opt.step()
    print(f"batch {n}: log loss {loss.item():.4f}")
