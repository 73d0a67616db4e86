"""DeepSpeed's torch_autocast fp16 mode without ZeRO reports a skipped step as applied.

The GradScaler skips the step, but was_step_applied() is True, skipped_steps stays 0 and the scheduler
advances. The true gradient is 1, which overflows fp16 at the initial scale of 65536 and fits at 32768.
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


def run(workaround: bool = False) -> list[tuple[float, bool, int, int]]:
    """Take an overflowing step and then a clean one."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0.0,
        "torch_autocast": {"enabled": True, "dtype": "float16"},
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.5)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)
    history = []
    for _ in range(2):
        engine.backward(engine(torch.ones(1, 1)).float().sum())
        if workaround:  # the engine reads this attribute after the step
            optimizer.overflow = not all(p.grad.isfinite().all() for p in model.parameters())
        engine.step()
        history.append((model.weight.item(), engine.was_step_applied(), engine.skipped_steps, scheduler.last_epoch))
    return history


expected = [(0.0, False, 1, 0), (-1.0, True, 1, 1)]
observed = run()
print("(weight, was_step_applied, skipped_steps, scheduler steps) after an overflow and after a clean step")
print(f"observed {observed}\nexpected {expected}")
if observed[0] != (0.0, True, 0, 1):
    sys.exit("fault not shown: no skipped step is reported as applied")
repaired = run(workaround=True)
print(f"workaround (set optimizer.overflow): {repaired}")
assert repaired == expected, "the workaround failed"
