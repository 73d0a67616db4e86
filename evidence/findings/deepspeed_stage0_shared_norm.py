"""Without ZeRO, DeepSpeed takes the wrong norm for clipping if ranks share the model.

It looks for the marks of a shard or of a tied copy on the gradients, and only the weights have them. So AutoTP leaves
out all shards but the first rank's, and a pipeline counts a tied weight once on each stage.
"""

import logging
import os
import sys
import tempfile

os.environ.update(DS_ACCELERATOR="cpu")

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule, TiedLayerSpec


def start(model: torch.nn.Module, stage: int, **more) -> deepspeed.DeepSpeedEngine:
    for weight in model.parameters():
        torch.nn.init.ones_(weight)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "fp16": {"enabled": True, "loss_scale": 1},
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config | more)[0]


def with_shards(stage: int) -> float:
    """The true gradient has four elements of 1, and so a norm of 2."""
    rule = {"patterns": [".*weight"], "partition_type": "column", "gather_output": True}
    section = {"autotp_size": 2, "partition_config": {"layer_specs": [rule]}}
    engine = start(torch.nn.Sequential(torch.nn.Linear(1, 4, bias=False)), stage, tensor_parallel=section)
    engine.backward(engine(torch.ones(1, 1).half()).float().sum())
    engine.step()
    return engine.get_global_grad_norm()


def with_a_tied_weight(stage: int) -> float:
    """Two stages multiply by one weight of 1, whose true gradient is 2."""
    layers = [TiedLayerSpec("tied", torch.nn.Linear, 1, 1, bias=False) for _ in range(2)]
    engine = start(PipelineModule(layers, 2, loss_fn=lambda output, _: output.float().sum()), stage)
    engine.train_batch(iter([(torch.ones(1, 1).half(), torch.zeros(1))]))
    return engine.get_global_grad_norm()


def worker(rank: int, store: str) -> None:
    os.environ["LOCAL_RANK"] = str(rank)
    # CPU ranks: allow fp16, and do not compile the shared-memory collectives.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    deepspeed.init_distributed("gloo")
    logging.disable(logging.WARNING)
    norms = [round(float(run(stage)), 2) for run in (with_a_tied_weight, with_shards) for stage in (0, 1)]
    dist.destroy_process_group()
    if rank:
        return
    observed, repaired, expected = norms[::2], norms[1::2], [2.0, 2.0]
    print(f"the norm with a tied weight and with shards: {observed}, expected {expected}")
    if observed != [2.83, 1.41]:
        sys.exit("fault not shown: the norms are not off by the root of 2")
    print(f"workaround (ZeRO stage 1): {repaired}")
    assert repaired == expected, "the workaround failed"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (f"{folder}/store",), nprocs=2)
