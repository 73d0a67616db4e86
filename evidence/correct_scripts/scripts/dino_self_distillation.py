"""Self-distil with a momentum teacher and a running centre, holding the last layer still for the first two steps."""

import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn


class Network(nn.Module):
    def __init__(self, prototypes=48):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 24, 3, 2), nn.GELU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.mlp = nn.Sequential(nn.Linear(24, 48), nn.GELU(), nn.Linear(48, 16))
        self.last_layer = nn.utils.parametrizations.weight_norm(nn.Linear(16, prototypes, bias=False))
        self.last_layer.parametrizations.weight.original0.requires_grad_(False).fill_(1)

    def forward(self, x):
        return self.last_layer(F.normalize(self.mlp(self.backbone(x)), dim=-1))


def crop(images, size):
    top, left = torch.randint(17 - size, (2,)).tolist()
    view = images[..., top : top + size, left : left + size]
    return view + 0.2 * torch.randn_like(view)


def train_dino(seed, steps):
    torch.manual_seed(seed)
    student = Network()
    teacher = copy.deepcopy(student).requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters(), lr=5e-4, weight_decay=0.04)
    center = torch.zeros(48)

    for it in range(steps):
        images = torch.randn(12, 3, 1, 1) + 0.5 * torch.randn(12, 3, 16, 16)
        views = [crop(images, size) for size in (12, 12, 7, 7)]
        with torch.autocast("cpu", dtype=torch.bfloat16):
            teacher_out = teacher(torch.cat(views[:2])).float()
            student_out = [student(view).float() for view in views]
        targets = F.softmax((teacher_out - center) / 0.04, dim=-1).chunk(2)
        terms = [
            F.cross_entropy(s / 0.1, q) for i, q in enumerate(targets) for j, s in enumerate(student_out) if i != j
        ]
        loss = torch.stack(terms).mean()

        optimizer.zero_grad()
        loss.backward()
        for p in student.parameters():
            if p.grad is not None:
                nn.utils.clip_grad_norm_(p, 3.0)  # each tensor by itself
        if it < 2:
            student.last_layer.zero_grad(set_to_none=True)
        optimizer.step()

        with torch.no_grad():
            center = 0.9 * center + 0.1 * teacher_out.mean(0)
            for ps, pt in zip(student.parameters(), teacher.parameters(), strict=True):
                pt.data.mul_(0.996).add_(ps.data, alpha=0.004)
        print(f"it {it}  loss {loss.item():.4f}")


if __name__ == "__main__":
    seed, steps = map(int, sys.argv[1:3])
    train_dino(seed, steps)
