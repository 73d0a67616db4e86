"""ZeRO-3 fetches two weights of three elements by all-reduce, on two ranks. It prints their sum.

Uninitialised memory is filled with NaN, so that the padding of the first weight shows if it reaches the second.
"""

import cpu_shim  # noqa: F401
import deepspeed
import torch

torch.use_deterministic_algorithms(True)
deepspeed.init_distributed("gloo")
model = torch.nn.Linear(1, 3)
torch.nn.init.ones_(model.weight)
torch.nn.init.ones_(model.bias)
zero = {"stage": 3, "stage3_use_all_reduce_for_fetch_params": True, "stage3_param_persistence_threshold": 0}
config = {
    "train_micro_batch_size_per_gpu": 1,
    "bf16": {"enabled": True},
    "zero_allow_untested_optimizer": True,
    "zero_optimization": zero | {"reduce_bucket_size": 1000},
}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 1.0), config=config)[0]
output = engine(torch.ones(1, 1, dtype=torch.bfloat16))
if torch.distributed.get_rank() == 0:
    print(f"weight plus bias is {output.flatten().tolist()}, expected 2 for each element")
