"""Train a small CNN in bf16 on PGD examples, clearing the weight gradients that the search leaves behind."""

import sys

import torch
import torch.nn as nn
import torch.nn.functional as F

EPSILON, ALPHA, PGD_STEPS = 8 / 255, 3 / 255, 3


def loss_of(model, x, y):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return F.cross_entropy(model(x), y)


def pgd(model, x, y):
    delta = torch.empty_like(x).uniform_(-EPSILON, EPSILON).requires_grad_()
    for _ in range(PGD_STEPS):
        loss_of(model, (x + delta).clamp(0, 1), y).backward()
        delta.data = (delta.data + ALPHA * delta.grad.sign()).clamp(-EPSILON, EPSILON)
        delta.grad.zero_()
    return (x + delta.detach()).clamp(0, 1)


seed, steps = map(int, sys.argv[1:3])
torch.manual_seed(seed)
digits = (torch.rand(10, 1, 12, 12) > 0.6).float()
model = nn.Sequential(
    nn.Conv2d(1, 8, 4, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(288, 10)
)
opt = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=5e-4, fused=True)
schedule = torch.optim.lr_scheduler.MultiStepLR(opt, [steps // 2 + 1], gamma=0.1)

for t in range(steps):
    y = torch.randint(10, (20,))
    x = 0.6 * digits[y] + 0.4 * torch.rand(20, 1, 12, 12)
    model.eval()
    x_adv = pgd(model, x, y)
    model.train()
    opt.zero_grad()
    loss = 0.5 * loss_of(model, x, y) + 0.5 * loss_of(model, x_adv, y)
    loss.backward()
    opt.step()
    schedule.step()
    print(f"{t}\t{schedule.get_last_lr()[0]:.4f}\t{loss.item():.4f}")
