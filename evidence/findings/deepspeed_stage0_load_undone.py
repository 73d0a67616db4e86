"""With bf16 and no ZeRO, the step after load_checkpoint(load_optimizer_states=False) undoes the load.

The load sets the half weights and leaves the fp32 masters, which the step then copies over them. A model
that starts at 0 loads a weight of 8 and takes a step of 1.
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


def start(weight: float) -> deepspeed.DeepSpeedEngine:
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    config = {"train_batch_size": 1, "gradient_clipping": 0.0, "bf16": {"enabled": True}}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def run(workaround: bool = False) -> list[float]:
    """Return the weight after the load and after one step."""
    engine = start(0.0)
    with tempfile.TemporaryDirectory() as folder:
        start(8.0).save_checkpoint(folder)
        engine.load_checkpoint(folder, load_optimizer_states=False)
    if workaround:
        engine.optimizer.refresh_fp32_params()
    loaded = engine.module.weight.item()
    engine.backward(engine(torch.ones(1, 1, dtype=torch.bfloat16)).float().sum())
    engine.step()
    return [loaded, engine.module.weight.item()]


expected = [8.0, 7.0]
observed = run()
print(f"weight after the load and after one step: {observed}, expected {expected}")
if observed != [8.0, -1.0]:
    sys.exit("fault not shown: the step does not start from the weight before the load")
repaired = run(workaround=True)
print(f"workaround (refresh the masters): {repaired}")
assert repaired == expected, "the workaround failed"
