"""DeepSpeed fp16 without ZeRO divides the gradient by a loss scale that it never applied.

engine.backward() scales the loss only for ZeRO optimizers, while step() at stage 0 still unscales. The true
gradient is 1 and SGD runs at lr 1, so one step must move the master weight by 1.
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


def run(stage: int, loss_scale: int, scale_by_hand: bool = False) -> tuple[float, float]:
    """Return the applied gradient and the loss scale."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1024},
        "zero_allow_untested_optimizer": True,
        "fp16": {"enabled": True, "loss_scale": loss_scale, "initial_scale_power": 10},
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    scale = engine.optimizer.loss_scale
    loss = engine(torch.ones(1, 1, dtype=torch.half)).float().sum()
    engine.backward(loss * scale if scale_by_hand else loss)
    engine.step()
    master = optimizer.param_groups[0]["params"][0]
    return -master.flatten()[0].item(), scale


for kind, loss_scale in [("dynamic", 0), ("static", 128)]:
    applied, scale = run(0, loss_scale)
    print(f"stage 0, {kind} scale {scale:g}: applied gradient {applied}, expected 1.0")
    if scale == 1 or applied != 1 / scale:
        sys.exit("fault not shown: the applied gradient is not 1/scale")
    by_hand, stage1 = run(0, loss_scale, scale_by_hand=True)[0], run(1, loss_scale)[0]
    print(f"workarounds: loss scaled by hand {by_hand}, ZeRO stage 1 {stage1}")
    assert by_hand == stage1 == 1.0, "a workaround failed"
