"""In fp16, Muon's momentum holds scaled gradients, so a change of the loss scale changes its weight.

Step 1 has the gradient diag(1, 0) and step 3 has diag(0, 1). Step 2 overflows, which halves a dynamic scale. The
momentum's two entries then stand in twice the ratio that they have under a static scale.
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
deepspeed.get_accelerator().is_fp16_supported = lambda: True


def run(loss_scale: int) -> float:
    """Return the first gradient's share of the momentum, over that of the last."""
    model = torch.nn.Linear(2, 2, bias=False)
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0.0,
        "optimizer": {"type": "Muon", "params": {"lr": 0.02, "momentum": 0.5}},
        "fp16": {"enabled": True, "loss_scale": loss_scale, "initial_scale_power": 8, "hysteresis": 1},
        "zero_optimization": {"stage": 2, "reduce_scatter": False, "reduce_bucket_size": 1000},
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    for entry, factor in ((0, 1.0), (0, float("inf")), (1, 1.0)):
        engine.backward(engine(torch.eye(2).half()).float()[entry, entry] * factor)
        engine.step()
    (state,) = engine.optimizer.optimizer.state.values()
    momentum = state["momentum_buffer"]
    return (momentum[0] / momentum[3]).item()


observed, repaired = run(loss_scale=0), run(loss_scale=256)
print(f"the earlier gradient counts {observed} times as much as the last, expected 0.5")
if observed != 1.0:
    sys.exit("fault not shown: the momentum does not keep the earlier scale")
print(f"workaround (a static loss scale): {repaired}")
assert repaired == 0.5, "the workaround failed"
