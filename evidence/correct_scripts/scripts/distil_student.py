"""Distil a frozen bf16 teacher into a student from soft labels and hidden features, in fp16 under Fabric."""

import sys

import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from torch import nn

TEMPERATURE, ALPHA, HINT_WEIGHT = 4.0, 0.7, 0.5


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(30, 24), nn.Hardswish())
        self.head = nn.Linear(24, 8)
        self.regressor = nn.Linear(24, 96)

    def forward(self, x):
        h = self.body(x)
        return self.head(h), self.regressor(h)


seed, steps = map(int, sys.argv[1:3])
precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
fabric = Fabric(accelerator="cpu", devices=1, plugins=precision)
fabric.seed_everything(seed)

teacher = nn.Sequential(nn.Linear(30, 96), nn.GELU(), nn.LayerNorm(96), nn.Linear(96, 8))
teacher.to(torch.bfloat16).eval().requires_grad_(False)
captured = {}
teacher[2].register_forward_hook(lambda module, args, output: captured.update(hint=output.float()))
student = Student()
student, optimizer = fabric.setup(student, torch.optim.NAdam(student.parameters(), lr=3e-3))

for step in range(steps):
    x = torch.randn(32, 30)
    with torch.no_grad():
        teacher_logits = 5 * teacher(x.bfloat16()).float()
    logits, hint = student(x)
    soft = F.kl_div(
        F.log_softmax(logits / TEMPERATURE, -1), F.softmax(teacher_logits / TEMPERATURE, -1), reduction="batchmean"
    )
    hard = F.cross_entropy(logits, teacher_logits.argmax(-1))
    loss = ALPHA * TEMPERATURE**2 * soft + (1 - ALPHA) * hard + HINT_WEIGHT * F.mse_loss(hint, captured["hint"])
    optimizer.zero_grad()
    fabric.backward(loss)
    fabric.clip_gradients(student, optimizer, max_norm=3.0, error_if_nonfinite=False)
    optimizer.step()
    fabric.print(f"step {step}: soft {soft.item():.4f}, hard {hard.item():.4f}")
