"""In a pipeline with fp16 and fp32 accumulation at stage 1, the stages do not sum the gradient of a tied weight.

The engine sums `weight.grad`, which ZeRO has already moved to `weight.grad_accum`. The two stages hold one matrix,
so their copies must stay equal.
"""

import logging
import os
import sys
import tempfile

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import torch
import torch.distributed as dist

# On the CPU: do not compile the shared-memory collectives.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
logging.disable(logging.WARNING)
deepspeed.get_accelerator().is_fp16_supported = lambda: True


def run(data_types: dict[str, str]) -> list[list[float]]:
    """Return each stage's copy after one step."""
    layers = [deepspeed.pipe.TiedLayerSpec("tied", torch.nn.Linear, 2, 2, bias=False) for _ in range(2)]
    model = deepspeed.pipe.PipelineModule(layers, 2, loss_fn=lambda y, _: y.float().sum(), partition_method="uniform")
    (weight,) = model.parameters()
    weight.data = torch.tensor([[1.0, 0.5], [0.0, 0.25]])
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0.0,
        "fp16": {"enabled": True, "loss_scale": 1},
        "data_types": data_types,
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 100},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD([weight], 0.25), config=config)
    engine.train_batch(iter([(torch.ones(1, 2).half(), torch.zeros(1))]))
    copies = [None, None]
    dist.all_gather_object(copies, weight.flatten().tolist())
    return copies


def worker(rank: int, folder: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    deepspeed.init_distributed("gloo")
    observed, repaired = run({"grad_accum_dtype": "fp32"}), run({})
    if rank:
        return
    print(f"the copies are {observed}, expected them to be equal")
    if observed[0] == observed[1]:
        sys.exit("fault not shown: the copies are equal")
    print(f"workaround (grad_accum_dtype unset): {repaired}")
    assert repaired[0] == repaired[1], "the workaround failed"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (folder,), nprocs=2)
