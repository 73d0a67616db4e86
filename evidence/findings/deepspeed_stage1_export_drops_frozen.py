"""At ZeRO stage 1, zero_to_fp32 leaves the frozen weights out of the model, and says nothing.

The engine saves frozen weights for that tool only from stage 2 on.
"""

import logging
import os
import sys
import tempfile

os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0")

import deepspeed
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

# One CPU rank: do not compile the shared-memory collectives.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
deepspeed.init_distributed("gloo")
logging.disable(logging.WARNING)


def exported(stage: int) -> list[str]:
    """Return the names in the fp32 model of a layer with a frozen bias."""
    model = torch.nn.Linear(2, 2)
    model.bias.requires_grad_(False)
    config = {
        "train_batch_size": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100},
    }
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW([model.weight]), config=config)[0]
    with tempfile.TemporaryDirectory() as folder:
        engine.save_checkpoint(folder)
        return sorted(get_fp32_state_dict_from_zero_checkpoint(folder))


expected = ["bias", "weight"]
observed = exported(stage=1)
print(f"the exported model has {observed}, expected {expected}")
if observed != ["weight"]:
    sys.exit("fault not shown: the frozen weight is there")
repaired = exported(stage=2)
print(f"workaround (stage 2): {repaired}")
assert repaired == expected, "the workaround failed"
