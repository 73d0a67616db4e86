"""BF16_Optimizer throws away the gradient of a loss term that does not pass through the engine's output.

It clears all gradients when the backward pass reaches that output. A term that was computed later has had its turn
by then. Here both weights have the gradient 1.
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


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.main, self.side = (torch.nn.Parameter(torch.zeros(1)) for _ in range(2))

    def forward(self) -> torch.Tensor:
        return self.main.sum()


def run(immediate: bool = False) -> list[float]:
    """Return the gradients that one step applies to the two weights."""
    model = Model()
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": True, "immediate_grad_update": immediate},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": {"stage": 1},
        "zero_allow_untested_optimizer": True,
    }
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1.0), config=config)[0]
    engine.backward(engine() + model.side.sum())
    engine.step()
    return [abs(weight.item()) for weight in (model.main, model.side)]


expected = [1.0, 1.0]
observed = run()
print(f"applied gradients: {observed}, expected {expected}")
if observed != [1.0, 0.0]:
    sys.exit("fault not shown: the second term keeps its gradient")
repaired = run(immediate=True)
print(f"workaround (immediate_grad_update): {repaired}")
assert repaired == expected, "the workaround failed"
