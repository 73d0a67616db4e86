"""DeepSpeed's torch_autocast fp16 mode under ZeRO never lowers the loss scale after an overflow.

ZeRO sees the overflow and returns from step() before the GradScaler is updated. The true gradient here is 1,
which overflows fp16 at the initial scale of 65536 and fits at 32768. One skip should be enough; instead every
step is skipped.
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


def run(stage: int, workaround: bool = False) -> tuple[float, int, float]:
    """Return the loss scale, the number of skips and the weight after five steps."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1024},
        "zero_allow_untested_optimizer": True,
        "torch_autocast": {"enabled": True, "dtype": "float16"},
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    scaler = engine.optimizer.torch_autocast_gradscaler
    for _ in range(5):
        engine.backward(engine(torch.ones(1, 1)).float().sum())
        skips = engine.skipped_steps
        engine.step()
        if workaround and engine.skipped_steps > skips:
            lowered = scaler.get_scale() * scaler.get_backoff_factor()
            scaler.load_state_dict({**scaler.state_dict(), "scale": lowered, "_growth_tracker": 0})
    result = scaler.get_scale(), engine.skipped_steps, safe_get_full_fp32_param(model.weight).item()
    engine.destroy()
    return result


expected = (32768.0, 1, -4.0)
for stage in (1, 2, 3):
    observed = run(stage)
    print(f"stage {stage}: (scale, skips, weight) {observed}, expected {expected}")
    if observed != (65536.0, 5, 0.0):
        sys.exit(f"fault not shown at stage {stage}: training is not stuck at the initial scale")
    repaired = run(stage, workaround=True)
    print(f"stage {stage}, workaround (lower the scale by hand): {repaired}")
    assert repaired == expected, "the workaround failed"
