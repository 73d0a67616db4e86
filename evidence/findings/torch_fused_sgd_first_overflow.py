"""Fused SGD keeps uninitialised momentum when GradScaler skips the very first step.

The buffer comes from torch.empty_like(), the kernel skips without writing it, and the next step takes it for
real momentum. The true gradient is 1, which overflows fp16 at the initial scale of 65536 and fits at 32768.
"""

import math
import sys

import torch

# This fills torch.empty memory with NaN. Without it, the result depends on what the memory held before.
torch.use_deterministic_algorithms(True)


def run(fused: bool, zero_momentum: bool = False) -> list[float]:
    """Return the weight after an overflowing step and after each of two clean ones."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5, fused=fused)
    if zero_momentum:  # equal to a fresh optimizer as long as dampening is 0
        for parameter in model.parameters():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    scaler = torch.amp.GradScaler("cpu")
    weights = []
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(torch.ones(1, 1)).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        weights.append(model.weight.item())
    return weights


expected = [0.0, -1.0, -2.5]
observed = run(fused=True)
print(f"weights {observed}, expected {expected}")
if observed[0] != 0.0 or not math.isnan(observed[1]):
    sys.exit("fault not shown: the step after the skip did not read uninitialised memory")
unfused, zeroed = run(fused=False), run(fused=True, zero_momentum=True)
print(f"workarounds: fused=False {unfused}, momentum set to zero beforehand {zeroed}")
assert unfused == zeroed == expected, "a workaround failed"
