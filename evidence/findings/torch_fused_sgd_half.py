"""On a CPU, fused SGD leaves most elements of an fp16 or bf16 weight as they were.

The kernel's vector loop never stores its result, so only the few elements after the last whole vector move.
Every element here has the gradient 1, and should go from 1 to 0.5. The same loop reads past the end of the momentum.
"""

import sys

import torch

SIZE = 1000


def moved(dtype: torch.dtype, fused: bool) -> int:
    """Return how many elements one step brings to their right value."""
    weight = torch.ones(SIZE, dtype=dtype, requires_grad=True)
    weight.sum().backward()
    torch.optim.SGD([weight], lr=0.5, fused=fused).step()
    return int((weight == 0.5).sum())


def last_momentum(dtype: torch.dtype, behind: float) -> float:
    """Return the last element of a momentum of 1 after one step, with these values in the memory behind it."""
    weight = torch.ones(64, dtype=dtype, requires_grad=True)
    weight.sum().backward()
    optimizer = torch.optim.SGD([weight], lr=0.5, momentum=0.5, fused=True)
    memory = torch.tensor([1.0] * 64 + [behind] * 64, dtype=dtype)
    optimizer.state[weight]["momentum_buffer"] = memory[:64]
    optimizer.step()
    return memory[63].item()


for dtype in (torch.float16, torch.bfloat16):
    observed = moved(dtype, fused=True)
    print(f"{dtype}: {observed} elements moved, expected {SIZE}")
    if observed == SIZE:
        sys.exit("fault not shown: every element moved")
    print(f"the momentum ends in {last_momentum(dtype, 0.0)} or {last_momentum(dtype, 7.0)}, expected 1.5")
    unfused = moved(dtype, fused=False)
    print(f"workaround: fused=False moves {unfused}")
    assert unfused == SIZE, "the workaround failed"
