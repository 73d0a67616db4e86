"""DeepSpeed's torch_autocast fp16 mode under ZeRO updates the GradScaler once for each parameter group.

With two groups the scale grows twice as often, and when it grows between them, the second is unscaled by the
new scale. Both gradients here are 1 and SGD runs at lr 1, so two steps must take both parameters to -2.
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


def run(stage: int, interval: int) -> tuple[float, float, float]:
    """Return the loss scale, the weight and the bias after two steps."""
    model = torch.nn.Linear(1, 1)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1024},
        "zero_allow_untested_optimizer": True,
        "torch_autocast": {"enabled": True, "dtype": "float16"},
    }
    optimizer = torch.optim.SGD([{"params": [model.weight]}, {"params": [model.bias]}], lr=1.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    scaler = engine.optimizer.torch_autocast_gradscaler
    scaler.load_state_dict({**scaler.state_dict(), "scale": 16.0, "growth_interval": interval})
    for _ in range(2):
        engine.backward(engine(torch.ones(1, 1)).float().sum())
        engine.step()
    weight, bias = (safe_get_full_fp32_param(parameter).item() for parameter in model.parameters())
    engine.destroy()
    return scaler.get_scale(), weight, bias


expected = (16.0, -2.0, -2.0)
for stage in (1, 2, 3):
    observed = run(stage, interval=3)
    print(f"stage {stage}: (scale, weight, bias) {observed}, expected {expected}")
    if observed != (32.0, -2.0, -1.5):
        sys.exit(f"fault not shown at stage {stage}: the scale did not grow between the groups")
    repaired = run(stage, interval=2 * 2)
    print(f"stage {stage}, workaround (an interval of 2 steps times 2 groups): {repaired}")
    assert repaired == (32.0, -2.0, -2.0), "the workaround failed"
