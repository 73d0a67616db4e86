"""With DTensor weights, an overflow in one rank's shard is not told to the others if the first gradient is replicated.

GradScaler's check for infinities is reduced over the ranks by the placement of the first gradient alone. Here a bias
that both ranks hold comes first, and only the second rank's row of the matrix overflows.
"""

import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor


def run(shard_first: bool) -> list[tuple[float, float]]:
    """Return each rank's copy of the bias, and its scale, after one step."""
    mesh = init_device_mesh("cpu", (2,))
    bias = torch.nn.Parameter(distribute_tensor(torch.zeros(1), mesh, [Replicate()]))
    matrix = torch.nn.Parameter(distribute_tensor(torch.zeros(2, 2), mesh, [Shard(0)]))
    optimizer = torch.optim.SGD([matrix, bias] if shard_first else [bias, matrix], lr=1.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    x = distribute_tensor(torch.tensor([[1.0, 1.0], [1.0, 100.0]]), mesh, [Shard(0)])
    loss = (matrix.half() * x.half()).float().full_tensor().sum() + bias.full_tensor().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    results = [None, None]
    dist.all_gather_object(results, (bias.to_local().item(), scaler.get_scale()))
    return results


def worker(rank: int, store: str) -> None:
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    observed, repaired = run(shard_first=False), run(shard_first=True)
    dist.destroy_process_group()
    if rank:
        return
    expected = [(0.0, 512.0), (0.0, 512.0)]
    print(f"(bias, scale) on each rank: {observed}, expected {expected}")
    if observed != [(-1.0, 1024.0), (0.0, 512.0)]:
        sys.exit("fault not shown: the step is not skipped on one rank alone")
    print(f"workaround (a sharded weight first): {repaired}")
    assert repaired == expected, "the workaround failed"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (f"{folder}/store",), nprocs=2)
