"""deepspeed.initialize() with fp16 or bf16 and no ZeRO takes an optimizer step before training starts.

The step has zero gradients, but Adam counts it and weight decay acts on the master weights. The bias
correction is then one step ahead for good, so the first real update differs from plain AdamW's.
"""

import logging
import os
import sys

os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0")

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

# One CPU rank: allow fp16 on any CPU, and do not compile the shared-memory collectives.
get_accelerator().is_fp16_supported = lambda: True
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
deepspeed.init_distributed("gloo")
logging.disable(logging.WARNING)


def build() -> tuple[torch.nn.Linear, torch.optim.AdamW]:
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    return model, torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.1)


def state(optimizer: torch.optim.AdamW) -> tuple[int, float]:
    """Return Adam's step count and the fp32 weight that it updates."""
    master = optimizer.param_groups[0]["params"][0]
    return int(optimizer.state.get(master, {}).get("step", 0)), round(master.item(), 5)


def run(precision: dict, workaround: bool = False) -> list[tuple[int, float]]:
    model, optimizer = build()
    config = {"train_batch_size": 1, "gradient_clipping": 0.0, **precision}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if workaround:
        optimizer.state.clear()
        engine.optimizer.refresh_fp32_params()
    initial = state(optimizer)
    engine.backward(engine(torch.ones(1, 1, dtype=model.weight.dtype)).float().sum())
    engine.step()
    return [initial, state(optimizer)]


model, optimizer = build()
expected = [state(optimizer)]
model(torch.ones(1, 1)).sum().backward()
optimizer.step()
expected.append(state(optimizer))

print("(step count, weight) before training and after one step")
# A loss scale of 1 keeps out a separate fault: stage 0 does not scale the loss.
for precision in [{"fp16": {"enabled": True, "loss_scale": 1}}, {"bf16": {"enabled": True}}]:
    observed = run(precision)
    print(f"{next(iter(precision))}: {observed}, expected {expected}")
    if observed[0] != (1, 0.99):
        sys.exit("fault not shown: initialize() took no step")
    repaired = run(precision, workaround=True)
    print(f"workaround (clear the state, refresh the masters): {repaired}")
    assert repaired == expected, "the workaround failed"
