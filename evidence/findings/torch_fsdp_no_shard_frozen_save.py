"""Under FSDP1's NO_SHARD, state_dict() raises once a unit of frozen weights has run, as in LoRA.

The unit's input needs no gradient, so nothing after the backward pass gives that unit its parameters back.
"""

import sys
import tempfile
import warnings

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import CustomPolicy

warnings.simplefilter("ignore")


class Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.base, self.adapter = torch.nn.Linear(2, 2).requires_grad_(False), torch.nn.Linear(2, 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.adapter(self.base(x))


def run(sharding: ShardingStrategy) -> str:
    block = Block()
    model = FullyShardedDataParallel(
        torch.nn.Sequential(block),
        sharding_strategy=sharding,
        auto_wrap_policy=CustomPolicy(lambda module: module in (block, block.adapter)),
        device_id=torch.device("cpu"),
        use_orig_params=True,
    )
    model(torch.ones(1, 2)).sum().backward()
    try:
        with FullyShardedDataParallel.state_dict_type(model, torch.distributed.fsdp.StateDictType.FULL_STATE_DICT):
            model.state_dict()
    except AssertionError as error:
        return f"AssertionError: {str(error)[:60]}"
    return "saved"


def worker(rank: int, folder: str) -> None:
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    observed, repaired = run(ShardingStrategy.NO_SHARD), run(ShardingStrategy.SHARD_GRAD_OP)
    dist.destroy_process_group()
    if rank:
        return
    print(f"observed {observed}, expected saved")
    if "FSDP assumes" not in observed:
        sys.exit("fault not shown: saving does not raise")
    print(f"workaround (SHARD_GRAD_OP): {repaired}")
    assert repaired == "saved", "the workaround failed"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (folder,), nprocs=2)
