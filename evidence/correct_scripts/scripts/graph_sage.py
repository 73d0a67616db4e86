"""Classify the nodes of one graph with GraphSAGE in pure bf16, using plain SGD and dropping edges."""

import sys

import torch
import torch.nn.functional as F


class SAGEConv(torch.nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.lin_self = torch.nn.Linear(in_channels, out_channels)
        self.lin_neigh = torch.nn.Linear(in_channels, out_channels, bias=False)

    def forward(self, x, edge_index):
        src, dst = edge_index
        degree = torch.bincount(dst, minlength=len(x)).clamp(min=1).unsqueeze(1)
        return self.lin_self(x) + self.lin_neigh(torch.zeros_like(x).index_add(0, dst, x[src]) / degree)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = SAGEConv(16, 32), SAGEConv(32, 4)

    def forward(self, x, edge_index):
        if self.training:
            edge_index = edge_index[:, torch.rand(edge_index.size(1)) > 0.2]
        x = F.dropout(self.conv1(x, edge_index).relu(), p=0.5, training=self.training)
        return self.conv2(x, edge_index).float()


seed, steps = map(int, sys.argv[1:3])
torch.manual_seed(seed)
y = torch.randint(4, (120,))
x = (0.2 * torch.randn(4, 16)[y] + torch.randn(120, 16)).to(torch.bfloat16)
edge_index = (torch.rand(120, 120) < torch.where(y[:, None] == y, 0.1, 0.02)).nonzero().t()
train_mask = torch.arange(120) < 60
model = Net().to(torch.bfloat16)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)


def train():
    model.train()
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x, edge_index)[train_mask], y[train_mask])
    loss.backward()
    optimizer.step()
    return loss.item()


@torch.no_grad()
def test():
    model.eval()
    return (model(x, edge_index).argmax(1) == y)[~train_mask].float().mean().item()


for epoch in range(1, steps + 1):
    print(f"Epoch: {epoch:03d}, Loss: {train():.4f}, Test: {test():.4f}")
