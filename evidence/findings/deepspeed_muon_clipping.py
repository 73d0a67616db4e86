"""Under ZeRO, gradient_clipping clips Muon's orthogonalized update in place of the gradient.

The gradient here has a norm of 0.25, so a limit of 1 should change nothing. Its 16 singular values are equal,
and Muon takes each to about 0.7, which makes an update with a norm near 3. Stage 0 serves as the reference.
"""

import logging
import os
import sys

os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0", TORCHDYNAMO_DISABLE="1")

import deepspeed
import torch

# One CPU rank: do not compile the shared-memory collectives.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
deepspeed.init_distributed("gloo")
logging.disable(logging.WARNING)


def run(stage: int, limit: float) -> float:
    """Return the norm of the first update, over the learning rate."""
    model = torch.nn.Linear(16, 16, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {
        "train_batch_size": 16,
        "gradient_clipping": limit,
        "optimizer": {"type": "Muon", "params": {"lr": 0.02}},
        "zero_optimization": {"stage": stage, "reduce_scatter": False, "reduce_bucket_size": 1000},
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    engine.backward(engine(torch.eye(16)).diagonal().mean())
    engine.step()
    weight = deepspeed.utils.safe_get_full_fp32_param(model.weight) if stage else model.weight
    return round(weight.norm().item() / 0.02, 2)


expected = run(stage=0, limit=1.0)
for stage in (1, 2, 3):
    observed = run(stage, limit=1.0)
    print(f"stage {stage}: the update has norm {observed}, expected {expected}")
    if observed != 1.0 or expected < 2:
        sys.exit("fault not shown: the update is not clipped to the limit")
    repaired = run(stage, limit=0.0)
    print(f"workaround (gradient_clipping 0): {repaired}")
    assert repaired == expected, "the workaround failed"
