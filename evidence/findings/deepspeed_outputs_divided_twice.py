"""With loss.backward(), DeepSpeed divides by the micro-batches once for each output that the gradient passes.

A model that returns both its loss and its logits, as those of transformers do, is divided twice. The true mean
gradient is 1 and SGD runs at lr 1, so one step must move the weight by 1.
"""

import logging
import os
import sys

os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0")

import deepspeed
import torch

# One CPU rank: do not compile the shared-memory collectives.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
deepspeed.init_distributed("gloo")
logging.disable(logging.WARNING)
MICRO_BATCHES = 4


class WithLoss(torch.nn.Linear):
    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = super().forward(x)
        return logits.sum(), logits


def applied(stage: int, through_engine: bool) -> float:
    model = WithLoss(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {
        "train_batch_size": MICRO_BATCHES,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1024},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 1.0), config=config)
    for _ in range(MICRO_BATCHES):
        loss, _ = engine(torch.ones(1, 1))
        engine.backward(loss) if through_engine else loss.backward()
        engine.step()
    return -deepspeed.utils.safe_get_full_fp32_param(model.weight).item()


for stage in (1, 2):
    direct, workaround = applied(stage, through_engine=False), applied(stage, through_engine=True)
    print(f"stage {stage}: applied gradient {direct}, expected 1.0; with engine.backward {workaround}")
    if direct != 1 / MICRO_BATCHES:
        sys.exit("fault not shown")
    assert workaround == 1.0, "the workaround failed"
