"""Under FSDP2 with tensor parallelism, a full state dict cannot be loaded into a weight whose rows are split unevenly.

Both split a column-parallel weight by its rows. On a mesh of 2 x 2 ranks, 8 rows load, and 5 do not.
"""

import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module


def load(mesh, rows: int) -> str:
    model = fully_shard(
        parallelize_module(torch.nn.Linear(1, rows, False), mesh["tp"], ColwiseParallel()), mesh=mesh["dp"]
    )
    saved = torch.arange(float(rows))[:, None]
    try:
        set_model_state_dict(model, {"weight": saved.clone()}, options=StateDictOptions(full_state_dict=True))
    except AssertionError:
        return "AssertionError"
    return "loaded" if torch.equal(model.weight.full_tensor(), saved) else "loaded wrongly"


def worker(rank: int, store: str) -> None:
    dist.init_process_group("gloo", store=dist.FileStore(store, 4), rank=rank, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    observed, repaired = load(mesh, 5), load(mesh, 8)
    dist.destroy_process_group()
    if rank:
        return
    print(f"5 rows: {observed}, expected loaded")
    if observed != "AssertionError":
        sys.exit("fault not shown: the load does not raise")
    print(f"workaround (8 rows): {repaired}")
    assert repaired == "loaded", "the workaround failed"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (f"{folder}/store",), nprocs=4)
