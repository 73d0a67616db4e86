"""DeepSpeed fp16 applies half the gradient on every step on which the dynamic loss scale grows.

step() doubles the scale first and then unscales with the new value, although backward() used the old one. The
true gradient is 1 and SGD runs at lr 1, so the weight must fall by 1 on each step.
"""

import logging
import os
import sys

os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0")

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_fp32_param

# One CPU rank: allow fp16 on any CPU, and do not compile the shared-memory collectives.
get_accelerator().is_fp16_supported = lambda: True
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
deepspeed.init_distributed("gloo")
logging.disable(logging.WARNING)


def run(stage: int, loss_scale: int) -> tuple[list[float], list[bool]]:
    """Return, for each step, the applied gradient and whether the scale grew."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1024},
        "zero_allow_untested_optimizer": True,
        "fp16": {"enabled": True, "loss_scale": loss_scale, "initial_scale_power": 4, "loss_scale_window": 2},
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    applied, grew, previous = [], [], 0.0
    for _ in range(5):
        scale = engine.optimizer.loss_scale
        loss = engine(torch.ones(1, 1, dtype=torch.half)).float().sum()
        # At stage 0 the engine does not scale the loss (a separate fault), so do it here.
        # On a release without that fault, pass the plain loss.
        engine.backward(loss if stage else loss * scale)
        engine.step()
        weight = (safe_get_full_fp32_param(model.weight) if stage else model.weight).item()
        applied.append(previous - weight)
        grew.append(engine.optimizer.loss_scale > scale)
        previous = weight
    engine.destroy()
    return applied, grew


for stage in (1, 2, 3, 0):
    applied, grew = run(stage, loss_scale=0)
    print(f"stage {stage}: applied gradients {applied}, expected all 1.0; scale grew {grew}")
    if not any(grew) or applied != [0.5 if g else 1.0 for g in grew]:
        sys.exit(f"fault not shown at stage {stage}: growth steps are not halved")
    applied, _ = run(stage, loss_scale=16)
    print(f"stage {stage}, workaround (static loss scale): {applied}")
    assert applied == [1.0] * 5, "the workaround failed"
