"""With bf16 and no ZeRO, a pipeline cannot load its own checkpoint.

It is given the BF16_Optimizer, which expects a state for each replica. The engine hands it one state.
"""

import logging
import os
import sys
import tempfile

os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0")

import deepspeed
import torch

# One CPU rank: do not compile the shared-memory collectives.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
deepspeed.init_distributed("gloo")
logging.disable(logging.WARNING)


def run(stage: int) -> str:
    model = deepspeed.pipe.PipelineModule([torch.nn.Linear(2, 2)], num_stages=1)
    config = {"train_batch_size": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": stage}}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
    with tempfile.TemporaryDirectory() as folder:
        engine.save_checkpoint(folder)
        try:
            engine.load_checkpoint(folder)
        except KeyError as error:
            return f"KeyError: {error}"
    return "loaded"


observed = run(stage=0)
print(f"observed {observed}, expected loaded")
if observed != "KeyError: 0":
    sys.exit("fault not shown: the load does not raise")
repaired = run(stage=1)
print(f"workaround (ZeRO stage 1): {repaired}")
assert repaired == "loaded", "the workaround failed"
