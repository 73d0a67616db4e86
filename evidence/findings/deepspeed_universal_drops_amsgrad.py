"""A universal checkpoint leaves out the running maximum of Adam with amsgrad.

The converter takes the master and the two moments of each weight, and nothing else.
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


def start(stage: int, universal: bool) -> deepspeed.DeepSpeedEngine:
    model = torch.nn.Linear(1, 1, bias=False)
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 100},
        "checkpoint": {"load_universal": universal},
    }
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.5), amsgrad=True)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def maximum(engine: deepspeed.DeepSpeedEngine) -> float | None:
    (state,) = engine.optimizer.optimizer.state.values()
    return state["max_exp_avg_sq"][0].item() if "max_exp_avg_sq" in state else None


def resumed(stage: int, folder: str, tag: str) -> float | None:
    engine = start(stage, universal=tag == "universal")
    engine.load_checkpoint(folder, tag)
    return maximum(engine)


def save(stage: int, folder: str) -> float | None:
    """Take a step, and write an ordinary checkpoint and a universal one."""
    engine = start(stage, universal=False)
    engine.backward(engine(torch.ones(1, 1)).sum())
    engine.step()
    engine.save_checkpoint(folder, "sharded", {"universal_checkpoint_info": {"universal_checkpoint_version": 0.2}})
    convert = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
    convert += [f"--input_folder={folder}/sharded", f"--output_folder={folder}/universal"]
    subprocess.run(convert, check=True, stdout=subprocess.DEVNULL)
    return maximum(engine)


for stage in (2, 3):
    with tempfile.TemporaryDirectory() as folder:
        expected = save(stage, folder)
        observed, repaired = resumed(stage, folder, "universal"), resumed(stage, folder, "sharded")
    print(f"stage {stage}: max_exp_avg_sq is {observed}, expected {expected}; from the ordinary checkpoint {repaired}")
    if observed == expected:
        sys.exit("fault not shown: the maximum is loaded")
    assert repaired == expected, "the workaround failed"
