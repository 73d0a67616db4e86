"""Trains a body and a head at different rates, under a WarmupLR schedule that names no warmup_max_lr."""

import cpu_shim  # noqa: F401
import deepspeed
import torch
from torch import nn

deepspeed.init_distributed("gloo")
torch.manual_seed(torch.distributed.get_rank())
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(
    [{"params": model[0].parameters(), "lr": 1e-3}, {"params": model[2].parameters(), "lr": 1e-2}]
)
config = {
    "train_micro_batch_size_per_gpu": 32,
    "gradient_clipping": 0.0,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 2}},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

for _ in range(16):
    x = torch.randn(32, 16)
    loss = nn.functional.mse_loss(engine(x.bfloat16()).float(), x[:, :4].sin())
    engine.backward(loss)
    engine.step()
