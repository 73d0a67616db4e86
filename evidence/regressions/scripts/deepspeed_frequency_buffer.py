"""Trains a bf16 regressor on timestep embeddings, whose frequencies the model keeps in an fp32 buffer."""

import cpu_shim  # noqa: F401
import deepspeed
import torch
from torch import nn


class TimestepRegressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(0, -2, 8))
        self.body = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))

    def forward(self, timesteps):
        angles = timesteps[:, None].float() * self.frequencies.float()
        embedding = torch.cat([angles.sin(), angles.cos()], dim=1)
        return self.body(embedding.to(self.body[0].weight.dtype))


deepspeed.init_distributed("gloo")
torch.manual_seed(torch.distributed.get_rank())
model = TimestepRegressor()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
config = {
    "train_micro_batch_size_per_gpu": 32,
    "gradient_clipping": 0.0,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

for _ in range(16):
    timesteps = torch.randint(4000, (32,))
    target = (timesteps[:, None] / torch.tensor([10.0, 20.0, 50.0, 100.0])).sin()
    loss = nn.functional.mse_loss(engine(timesteps).float(), target)
    engine.backward(loss)
    engine.step()
