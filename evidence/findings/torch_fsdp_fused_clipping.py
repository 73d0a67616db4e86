"""A fused optimizer raises after ShardedGradScaler.unscale_(), which clipping under FSDP1 needs.

unscale_() leaves an overflow flag of shape [1], and fused AdamW subtracts it in place from a step count of shape [].
"""

import sys
import warnings

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

warnings.simplefilter("ignore")
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)


def run(fused: bool) -> float | str:
    """Return the weight after one clipped step from 0, or the error."""
    linear = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(linear.weight)
    model = FullyShardedDataParallel(
        linear, mixed_precision=MixedPrecision(torch.float16), device_id=torch.device("cpu")
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=fused)
    scaler = ShardedGradScaler("cpu", init_scale=1024)
    scaler.scale(model(torch.ones(1, 1)).float().sum()).backward()
    scaler.unscale_(optimizer)
    model.clip_grad_norm_(0.5)
    try:
        scaler.step(optimizer)
    except RuntimeError as error:
        return str(error)
    return round(next(model.parameters()).item(), 5)


observed = run(fused=True)
print(f"fused: {observed}, expected -0.1")
if "doesn't match the broadcast shape" not in str(observed):
    sys.exit("fault not shown: the step does not raise")
repaired = run(fused=False)
print(f"workaround (fused=False): {repaired}")
assert repaired == -0.1, "the workaround failed"
