"""DeepSpeed's torch_autocast fp16 mode under ZeRO clips the gradient while it is still scaled.

The GradScaler unscales afterwards, so the effective limit is gradient_clipping / scale. With a limit of 1, a
true gradient of 0.25 must pass unchanged; what reaches SGD is 1/65536.
"""

import logging
import os
import sys
from math import isclose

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


def run(stage: int, limit: float, workaround: bool = False) -> float:
    """Return the applied gradient."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {
        "train_batch_size": 1,
        "gradient_clipping": limit,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1024},
        "zero_allow_untested_optimizer": True,
        "torch_autocast": {"enabled": True, "dtype": "float16"},
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(0.25 * engine(torch.ones(1, 1)).float().sum())
    if workaround:
        engine.optimizer.clip_grad = limit * engine.optimizer.torch_autocast_gradscaler.get_scale()
    engine.step()
    weight = (safe_get_full_fp32_param(model.weight) if stage else model.weight).item()
    engine.destroy()
    return -weight


for limit, expected in [(1.0, 0.25), (0.125, 0.125)]:
    control = run(0, limit)
    print(f"stage 0 (control), limit {limit}: applied gradient {control:.4g}, expected {expected}")
    assert isclose(control, expected, rel_tol=1e-4), "the control failed"
    for stage in (1, 2, 3):
        applied = run(stage, limit)
        print(f"stage {stage}, limit {limit}: applied gradient {applied:.4g}, expected {expected}")
        if not isclose(applied, limit / 65536, rel_tol=1e-4):
            sys.exit(f"fault not shown at stage {stage}: the gradient is not clipped to limit/scale")
        repaired = run(stage, limit, workaround=True)
        print(f"stage {stage}, workaround (multiply the limit by the scale): {repaired:.4g}")
        assert isclose(repaired, expected, rel_tol=1e-4), "the workaround failed"
