"""On one rank, FSDP1 with mixed precision raises for tied weights when gradients accumulate under no_sync()."""

import sys
import warnings
from contextlib import nullcontext

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

warnings.simplefilter("ignore")
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)


def run(no_sync: bool) -> float | str:
    """Return the gradient of w * w at w = 1, summed over two micro-batches, or the error."""
    model = torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in range(2)))
    model[1].weight = torch.nn.init.ones_(model[0].weight)
    sharded = FullyShardedDataParallel(
        model, mixed_precision=MixedPrecision(torch.bfloat16), device_id=torch.device("cpu"), use_orig_params=True
    )
    try:
        for context in (sharded.no_sync() if no_sync else nullcontext(), nullcontext()):
            with context:
                sharded(torch.ones(1, 1)).sum().backward()
    except RuntimeError as error:
        return str(error).partition(". ")[0]
    return model[0].weight.grad.item()


observed = run(no_sync=True)
print(f"under no_sync: {observed}, expected 4.0")
if "attempting to assign a gradient" not in str(observed):
    sys.exit("fault not shown: accumulating does not raise")
repaired = run(no_sync=False)
print(f"workaround (without no_sync): {repaired}")
assert repaired == 4.0, "the workaround failed"
