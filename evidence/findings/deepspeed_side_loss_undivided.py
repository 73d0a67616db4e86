"""With loss.backward(), DeepSpeed divides by the micro-batches only what passes the engine's outputs.

A loss term that calls a submodule directly is summed over the micro-batches. The true mean gradient of both weights is
1 and SGD runs at lr 1, so one step must move each by 1.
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


class TwoParts(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.main, self.side = torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.main(x).sum()


def applied(stage: int, through_engine: bool) -> list[float]:
    model = TwoParts()
    for weight in model.parameters():
        torch.nn.init.zeros_(weight)
    config = {
        "train_batch_size": MICRO_BATCHES,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1024},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 1.0), config=config)
    x = torch.ones(1, 1)
    for _ in range(MICRO_BATCHES):
        loss = engine(x) + model.side(x).sum()
        engine.backward(loss) if through_engine else loss.backward()
        engine.step()
    return [-deepspeed.utils.safe_get_full_fp32_param(weight).item() for weight in model.parameters()]


for stage in (1, 2, 3):
    direct, workaround = applied(stage, through_engine=False), applied(stage, through_engine=True)
    print(f"stage {stage}: applied gradients {direct}, expected [1.0, 1.0]; with engine.backward {workaround}")
    if direct != [1, MICRO_BATCHES]:
        sys.exit("fault not shown")
    assert workaround == [1, 1], "the workaround failed"
