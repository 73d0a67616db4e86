"""Trains a regressor under ZeRO-2 on three sources of data, with a backward call for each before one step."""

import cpu_shim  # noqa: F401
import deepspeed
import torch
from torch import nn

deepspeed.init_distributed("gloo")
torch.manual_seed(torch.distributed.get_rank())
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
config = {
    "train_micro_batch_size_per_gpu": 32,
    "gradient_clipping": 0.0,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

for _ in range(16):
    for spread in (0.5, 1.0, 2.0):
        x = spread * torch.randn(32, 16)
        loss = nn.functional.mse_loss(engine(x.bfloat16()).float(), x[:, :4].sin())
        engine.backward(loss)
    engine.step()
