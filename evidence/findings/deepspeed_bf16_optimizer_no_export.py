"""zero_to_fp32 rejects a stage 1 checkpoint if the run had bf16 weights and accumulated gradients in fp32.

That config selects BF16_Optimizer, whose state does not name its stage.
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

model = torch.nn.Linear(2, 2, bias=False)
torch.nn.init.ones_(model.weight)
config = {
    "train_batch_size": 1,
    "bf16": {"enabled": True},
    "data_types": {"grad_accum_dtype": "fp32"},
    "zero_optimization": {"stage": 1},
}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
with tempfile.TemporaryDirectory() as folder:
    engine.save_checkpoint(folder)
    try:
        get_fp32_state_dict_from_zero_checkpoint(folder)
    except ValueError as error:
        print(f"observed: {error}; expected the fp32 model")
        assert "is not a zero checkpoint" in str(error)
    else:
        sys.exit("fault not shown: the checkpoint was converted")
master = deepspeed.utils.safe_get_full_fp32_param(model.weight)
print(f"workaround (read the master during the run): {master.tolist()} in {master.dtype}")
assert master.dtype == torch.float32 and master.eq(1).all(), "the workaround failed"
