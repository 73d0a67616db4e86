"""Train a classifier in bf16 with sharpness-aware minimisation, which takes its gradient at perturbed weights."""

import sys

import torch
from torch import nn

RHO = 0.05

seed, steps = map(int, sys.argv[1:3])
torch.manual_seed(seed)
centres = torch.randn(6, 24)
model = nn.Sequential(nn.Linear(24, 64), nn.BatchNorm1d(64), nn.Mish(), nn.Linear(64, 6))
weights = list(model.parameters())
sgd = torch.optim.SGD(weights, lr=0.05, momentum=0.9, weight_decay=5e-4)


@torch.autocast("cpu", dtype=torch.bfloat16)
def objective(x, y):
    return nn.functional.cross_entropy(model(x), y, label_smoothing=0.1)


for step in range(steps):
    y = torch.randint(6, (40,))
    x = centres[y] + 2 * torch.randn(40, 24)

    # Climb to the worst point nearby.
    model[1].momentum = 0.1
    loss = objective(x, y)
    loss.backward()
    with torch.no_grad():
        length = nn.utils.get_total_norm([w.grad for w in weights])
        original = [w.clone() for w in weights]
        for w in weights:
            w += RHO * w.grad / (length + 1e-12)
    sgd.zero_grad()

    # Take the gradient there, leaving the running statistics alone, and apply it at the original point.
    model[1].momentum = 0.0
    perturbed = objective(x, y)
    perturbed.backward()
    for w, saved in zip(weights, original, strict=True):
        w.data = saved
    sgd.step()
    sgd.zero_grad()
    print(f"{step}: loss {loss.item():.4f}, sharpness {(perturbed - loss).item():.4f}")
