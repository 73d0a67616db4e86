"""Accelerate does not report that a fused optimizer skipped a step, so the scheduler advances.

It infers a skip from optimizer.step() not being called. A fused optimizer is always called and skips inside
its kernel. The true gradient is 1, which overflows fp16 at the initial scale of 65536.
"""

import sys

import torch
from accelerate import Accelerator


def run(fused: bool) -> dict[str, float]:
    """Take one overflowing step."""
    accelerator = Accelerator(cpu=True, mixed_precision="fp16")
    # On CPU, Accelerate turns fp16 off; these two attributes are what it sets on a GPU.
    accelerator.native_amp = True
    accelerator.scaler = torch.amp.GradScaler("cpu")
    linear = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(linear.weight)
    optimizer = torch.optim.AdamW(linear.parameters(), lr=0.1, fused=fused)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
    model, optimizer, scheduler = accelerator.prepare(linear, optimizer, scheduler)
    accelerator.backward(model(torch.ones(1, 1)).sum())
    optimizer.step()
    scheduler.step()
    return {
        "weight": linear.weight.item(),
        "scale": accelerator.scaler.get_scale(),
        "skipped": accelerator.optimizer_step_was_skipped,
        "lr": scheduler.get_last_lr()[0],
    }


expected = {"weight": 1.0, "scale": 32768.0, "skipped": True, "lr": 0.1}
observed = run(fused=True)
print(f"observed {observed}\nexpected {expected}")
if observed != {**expected, "skipped": False, "lr": 0.05}:
    sys.exit("fault not shown: no skipped step is reported as applied")
repaired = run(fused=False)
print(f"workaround (fused=False): {repaired}")
assert repaired == expected, "the workaround failed"
