"""Under a zero-bubble schedule, DDP does not average the gradients of a pipeline's later stages.

Two pipelines of two ranks have four stages, each one weight of 1. One replica's inputs are 1 and the other's 3, so the
true gradient of every weight is 2.
"""

import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble
from torch.nn.parallel import DistributedDataParallel


def run(mesh, with_ddp: bool) -> list[list[float]]:
    """Return the gradients of each rank's two stages."""
    place, replicas = mesh.get_local_rank("pipe"), mesh.get_group("data")
    layers, stages = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)], []
    for index, layer in zip((place, place + 2), layers, strict=True):
        torch.nn.init.ones_(layer.weight)
        module = DistributedDataParallel(layer, process_group=replicas) if with_ddp else layer
        examples = torch.ones(1, 1, requires_grad=index > 0), torch.ones(1, 1, requires_grad=True)
        stages.append(PipelineStage(module, index, 4, torch.device("cpu"), *examples, group=mesh.get_group("pipe")))
    schedule = ScheduleInterleavedZeroBubble(stages, 4, loss_fn=lambda output, _: output.sum())
    if place == 0:
        schedule.step(torch.full((4, 1), 1.0 + 2 * replicas.rank()))
    else:
        schedule.step(target=torch.zeros(4))
    for layer in () if with_ddp else layers:
        dist.all_reduce(layer.weight.grad, group=replicas)
        layer.weight.grad /= 2
    results = [None] * 4
    dist.all_gather_object(results, [layer.weight.grad.item() for layer in layers])
    return results


def worker(rank: int, store: str) -> None:
    dist.init_process_group("gloo", store=dist.FileStore(store, 4), rank=rank, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "pipe"))
    observed, repaired = run(mesh, with_ddp=True), run(mesh, with_ddp=False)
    dist.destroy_process_group()
    if rank:
        return
    expected = [[2.0, 2.0]] * 4
    print(f"gradients on each rank: {observed}, expected {expected}")
    if observed != [[2.0, 1.0], [1.0, 1.0], [2.0, 3.0], [3.0, 3.0]]:
        sys.exit("fault not shown: the later stages do not each keep their own gradient")
    print(f"workaround (an all-reduce by hand): {repaired}")
    assert repaired == expected, "the workaround failed"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (f"{folder}/store",), nprocs=4)
