"""With FSDP1 and a fused optimizer, an overflow in one rank's shard skips the step on that rank alone.

ShardedGradScaler tells the ranks of an overflow in unscale_(), which a fused optimizer's step does not call.
Each of two ranks holds one of two weights, and only the second weight's gradient overflows fp16.
"""

import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler


def run(fused: bool) -> list[tuple[float, float]]:
    """Return each rank's weight and scale after one step."""
    linear = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(linear.weight)
    model = FullyShardedDataParallel(
        linear, mixed_precision=MixedPrecision(torch.float16), device_id=torch.device("cpu")
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=fused)
    scaler = ShardedGradScaler("cpu", init_scale=1024)
    scaler.scale(model(torch.tensor([[1.0, 100.0]])).float().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    results = [None, None]
    dist.all_gather_object(results, (round(next(model.parameters()).item(), 5), scaler.get_scale()))
    return results


def worker(rank: int, store: str) -> None:
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    observed, repaired = run(fused=True), run(fused=False)
    dist.destroy_process_group()
    if rank:
        return
    expected = [(0.0, 512.0), (0.0, 512.0)]
    print(f"(weight, scale) on each rank: {observed}, expected {expected}")
    if observed != [(-0.1, 1024.0), (0.0, 512.0)]:
        sys.exit("fault not shown: the step is not skipped on one rank alone")
    print(f"workaround (fused=False): {repaired}")
    assert repaired == expected, "the workaround failed"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (f"{folder}/store",), nprocs=2)
