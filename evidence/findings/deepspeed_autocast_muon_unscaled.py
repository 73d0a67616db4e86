"""In torch_autocast mode with fp16, ZeRO divides Muon's update by the loss scale.

The update takes the place of the scaled gradient, and has lost the scale by being orthogonalized. The GradScaler
then unscales it all the same. The same run in bf16 serves as the reference.
"""

import logging
import os
import sys

os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0", TORCHDYNAMO_DISABLE="1")

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

# One CPU rank: allow fp16 on any CPU, and do not compile the shared-memory collectives.
get_accelerator().is_fp16_supported = lambda: True
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
deepspeed.init_distributed("gloo")
logging.disable(logging.WARNING)


def run(stage: int, dtype: str) -> float:
    """Return the norm of the first update, over the learning rate."""
    model = torch.nn.Linear(16, 16, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {
        "train_batch_size": 16,
        "gradient_clipping": 0.0,
        "optimizer": {"type": "Muon", "params": {"lr": 0.02}},
        "zero_optimization": {"stage": stage, "reduce_scatter": False, "reduce_bucket_size": 1000},
        "torch_autocast": {"enabled": True, "dtype": dtype},
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    engine.backward(engine(torch.eye(16)).float().diagonal().mean())
    engine.step()
    return deepspeed.utils.safe_get_full_fp32_param(model.weight).norm().item() / 0.02


for stage in (1, 2, 3):
    observed, expected = run(stage, "float16"), run(stage, "bfloat16")
    print(f"stage {stage}: the update has norm {observed:.3g}; with the workaround (bf16), {expected:.3g}")
    if not 0.9 < observed * 65536 / expected < 1.1:
        sys.exit("fault not shown: the update is not divided by the scale of 65536")
    assert expected > 2, "the workaround failed"
