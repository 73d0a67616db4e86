"""After ZeRO-3 loads a universal checkpoint, Adam's step count advances once for each parameter group.

The load gives every group the same count tensor. It also gives every group the settings of the first. Two
weights, in a group each, have a gradient of 1, so Adam moves each by its learning rate at every step.
"""

import logging
import os
import subprocess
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


def start(rates: list[float], universal: bool) -> deepspeed.DeepSpeedEngine:
    model = torch.nn.Linear(1, 1)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    groups = [{"params": [p], "lr": rate} for p, rate in zip(model.parameters(), rates, strict=True)]
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 100},
        "checkpoint": {"load_universal": universal},
    }
    return deepspeed.initialize(model=model, optimizer=torch.optim.Adam(groups), config=config)[0]


def train(engine: deepspeed.DeepSpeedEngine) -> dict[str, list[float]]:
    """Take two steps."""
    for _ in range(2):
        engine.backward(engine(torch.ones(1, 1)).sum())
        engine.step()
    return {
        "counts": [int(state["step"]) for state in engine.optimizer.optimizer.state.values()],
        "rates": engine.get_lr(),
        "weights": [round(deepspeed.utils.safe_get_full_fp32_param(p).item(), 4) for p in engine.parameters()],
    }


def resume(folder: str, rates: list[float], workaround: bool = False) -> dict[str, list[float]]:
    engine = start(rates, universal=True)
    engine.load_checkpoint(folder, "universal")
    if workaround:
        for state in engine.optimizer.optimizer.state.values():
            state["step"] = state["step"].clone()
        for group, rate in zip(engine.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
    return train(engine)


RATES = [0.1, 0.01]
with tempfile.TemporaryDirectory() as folder:
    uninterrupted = start(RATES, universal=False)
    train(uninterrupted)
    uninterrupted.save_checkpoint(folder, "sharded")
    expected = train(uninterrupted)
    convert = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
    convert += [f"--input_folder={folder}/sharded", f"--output_folder={folder}/universal"]
    subprocess.run(convert, check=True, stdout=subprocess.DEVNULL)

    observed = resume(folder, RATES)
    print(f"two steps after a resume at step 2\nobserved {observed}\nexpected {expected}")
    if observed["counts"] != [6, 6]:
        sys.exit("fault not shown: the count does not advance twice a step")
    repaired = resume(folder, RATES, workaround=True)
    print(f"workaround (clone the counts, set the rates again): {repaired}")
    assert repaired == expected, "the workaround failed"
