"""At stage 1 with overlap_comm, a weight that is idle in a step's last micro-batch is not averaged over the ranks.

Such a weight is common where tokens are routed. Here it has the gradient 1 on one rank and 3 on the other, in the
first of two micro-batches. The mean is 1 and SGD runs at lr 1, so each of its elements must move by 1.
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


class Branching(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branch, self.main = torch.nn.Linear(6, 1, bias=False), torch.nn.Linear(6, 1, bias=False)

    def forward(self, x: torch.Tensor, with_branch: bool) -> torch.Tensor:
        return self.main(x).sum() + (self.branch(x).sum() if with_branch else 0)


def applied(overlap: bool) -> float:
    model = Branching()
    torch.nn.init.zeros_(model.branch.weight)
    config = {
        "train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 100, "overlap_comm": overlap},
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 1.0), config=config)
    for with_branch in (True, False):
        engine.backward(engine(torch.full((1, 6), 1.0 + 2 * dist.get_rank()), with_branch))
        engine.step()
    return -model.branch.weight.mean().item()


def worker(rank: int, folder: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    deepspeed.init_distributed("gloo")
    observed, repaired = applied(overlap=True), applied(overlap=False)
    if rank:
        return
    print(f"the applied gradient is {observed}, expected 1.0")
    if observed != 0.5:
        sys.exit("fault not shown: it is not the gradient of one rank alone")
    print(f"workaround (overlap_comm off): {repaired}")
    assert repaired == 1, "the workaround failed"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (folder,), nprocs=2)
