"""ZeRO-3 raises on the first forward pass of a model that holds what torch.compile(module) returns.

DeepSpeed replaces each module's _parameters with a class of its own. The wrapper passes that assignment on to the
module inside, and keeps its plain dict.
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


def run(workaround: bool = False) -> str:
    layer = torch.nn.Linear(4, 4)
    if workaround:
        layer.compile(backend="eager")
    model = torch.nn.Sequential(layer if workaround else torch.compile(layer, backend="eager"))
    config = {
        "train_batch_size": 1,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 1000},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)
    try:
        engine.backward(engine(torch.ones(1, 4)).sum())
    except AttributeError as error:
        return f"raises {error}"
    engine.step()
    return "steps"


observed = run()
print(f"it {observed}, expected a step")
if "_in_forward" not in observed:
    sys.exit("fault not shown: ZeRO-3 takes the wrapper")
repaired = run(workaround=True)
print(f"workaround (module.compile()): it {repaired}")
assert repaired == "steps", "the workaround failed"
