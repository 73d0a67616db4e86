"""After ShardedGradScaler.unscale_, a fused optimizer takes a step that overflowed on both of two ranks.

unscale_() sums the ranks' overflow flags, and the fused kernel skips only if that sum is exactly 1.
"""

import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler


def run(fused: bool) -> float:
    """Return this rank's weight after a step whose whole gradient overflows fp16."""
    linear = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(linear.weight)
    model = FullyShardedDataParallel(
        linear, mixed_precision=MixedPrecision(torch.float16), device_id=torch.device("cpu")
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=fused)
    scaler = ShardedGradScaler("cpu", init_scale=1024)
    scaler.scale(model(torch.tensor([[100.0, 100.0]])).float().sum()).backward()
    scaler.unscale_(optimizer)
    model.clip_grad_norm_(1.0)
    scaler.step(optimizer)
    scaler.update()
    return next(model.parameters()).item()


def worker(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    observed, repaired = run(fused=True), run(fused=False)
    dist.destroy_process_group()
    if rank:
        return
    print(f"the weight is {observed}, expected 0.0")
    if observed == 0:
        sys.exit("fault not shown: the step is skipped")
    print(f"workaround (fused=False): {repaired}")
    assert repaired == 0, "the workaround failed"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (folder,), nprocs=2)
