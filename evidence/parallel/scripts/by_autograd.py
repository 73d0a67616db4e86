"""Tensor parallelism by torch's differentiable all-reduce. Each rank has a share of the loss and of the last bias."""

import common
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import VOCABULARY, WIDTH
from torch import nn
from torch.distributed.nn.functional import all_reduce

options = common.start()
rank, ranks = dist.get_rank(), dist.get_world_size()


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(4 * WIDTH, WIDTH).chunk(ranks, 0)[rank] / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(WIDTH, 4 * WIDTH).chunk(ranks, 1)[rank] / WIDTH)
        self.up_bias, self.down_bias = nn.Parameter(torch.zeros(len(self.up))), nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        hidden = F.gelu(F.linear(x, self.up, self.up_bias))
        return x + all_reduce(F.linear(hidden, self.down, self.down_bias / ranks))


model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Mlp(), nn.Linear(WIDTH, VOCABULARY))
copies = [*model[0].parameters(), model[1].down_bias, *model[2].parameters()]
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for tokens, targets in common.batches():
    with common.autocast(options):
        loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
    (loss / ranks).backward()
    common.reduce_gradients(copies, dist.group.WORLD)
    optimizer.step()
    optimizer.zero_grad()
