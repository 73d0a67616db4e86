"""ZeRO-2 without contiguous gradients, on two ranks whose gradients are 1 and 3. It prints the one that is applied."""

import cpu_shim  # noqa: F401
import deepspeed
import torch

deepspeed.init_distributed("gloo")
model, rank = torch.nn.Linear(4, 1, bias=False), torch.distributed.get_rank()
torch.nn.init.zeros_(model.weight)
config = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_clipping": 0.0,
    "bf16": {"enabled": True},
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 2, "contiguous_gradients": False, "reduce_bucket_size": 1000},
}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 1.0), config=config)[0]
engine.backward(engine(torch.full((1, 4), 1.0 + 2 * rank, dtype=torch.bfloat16)).sum())
engine.step()
if rank == 0:
    print(f"applied a gradient of {(-model.weight).flatten().tolist()}, expected 2 for each element")
