"""Under ZeRO, each of several backward calls for one step advances Muon's momentum.

The two micro-batches have the gradients diag(1, 0) and diag(0, 1), so they must count alike in the momentum.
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


def run(marks_the_boundary: bool) -> list[float]:
    """Return the momentum's diagonal after one step."""
    model = torch.nn.Linear(2, 2, bias=False)
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0.0,
        "optimizer": {"type": "Muon", "params": {"lr": 0.02, "momentum": 0.5}},
        "zero_optimization": {"stage": 2, "reduce_scatter": False, "reduce_bucket_size": 1000},
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    for entry in (0, 1):
        if marks_the_boundary:
            engine.set_gradient_accumulation_boundary(entry == 1)
        engine.backward(engine(torch.eye(2))[entry, entry])
    engine.step()
    (state,) = engine.optimizer.optimizer.state.values()
    return state["momentum_buffer"][::3].tolist()


observed, repaired = run(marks_the_boundary=False), run(marks_the_boundary=True)
print(f"the momentum's diagonal is {observed}, expected [0.5, 0.5]")
if observed == [0.5, 0.5]:
    sys.exit("fault not shown: the micro-batches count alike")
print(f"workaround (set_gradient_accumulation_boundary): {repaired}")
assert repaired == [0.5, 0.5], "the workaround failed"
