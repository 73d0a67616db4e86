"""With round_robin_gradients, a universal checkpoint gives the weights one another's values.

ZeRO then lays out the weights in another order, but notes their places as if it had not. The four weights here are
1, 2, 3 and 4, on two ranks.
"""

import logging
import os
import subprocess
import sys
import tempfile

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist

# On the CPU: do not compile the shared-memory collectives.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
logging.disable(logging.WARNING)


def start(round_robin: bool, universal: bool) -> deepspeed.DeepSpeedEngine:
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(4)))
    for number, weight in enumerate(model.parameters(), 1):
        torch.nn.init.constant_(weight, 0 if universal else number)
    config = {
        "train_batch_size": 2,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 100, "round_robin_gradients": round_robin},
        "checkpoint": {"load_universal": universal},
    }
    return deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), lr=0), config=config)[0]


def convert(folder: str) -> None:
    convert = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
    convert += [f"--input_folder={folder}/sharded", f"--output_folder={folder}/universal"]
    subprocess.run(convert, check=True, stdout=subprocess.DEVNULL)


def run(folder: str, round_robin: bool) -> list[float]:
    """Return the weights that a run without the setting gets from the universal checkpoint."""
    engine = start(round_robin, universal=False)
    engine.backward(engine(torch.ones(1, 2)).sum())
    engine.step()
    engine.save_checkpoint(folder, "sharded", {"universal_checkpoint_info": {"universal_checkpoint_version": 0.2}})
    if dist.get_rank() == 0:
        convert(folder)
    dist.barrier()
    engine = start(round_robin=False, universal=True)
    engine.load_checkpoint(folder, "universal")
    return [weight.mean().item() for weight in engine.parameters()]


def worker(rank: int, folder: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    deepspeed.init_distributed("gloo")
    observed, repaired = run(f"{folder}/on", round_robin=True), run(f"{folder}/off", round_robin=False)
    if rank:
        return
    print(f"the weights are {observed}, expected [1.0, 2.0, 3.0, 4.0]")
    if observed == [1, 2, 3, 4]:
        sys.exit("fault not shown: the weights are loaded")
    print(f"workaround (round_robin_gradients off): {repaired}")
    assert repaired == [1, 2, 3, 4], "the workaround failed"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (folder,), nprocs=2)
