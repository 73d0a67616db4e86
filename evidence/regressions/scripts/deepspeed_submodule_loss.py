"""Trains a regressor under ZeRO-2 with accumulation, and a second loss term that calls a submodule directly."""

import cpu_shim  # noqa: F401
import deepspeed
import torch
from torch import nn


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
        self.probe = nn.Linear(16, 4)

    def forward(self, x):
        return self.body(x)


deepspeed.init_distributed("gloo")
torch.manual_seed(torch.distributed.get_rank())
model = Regressor()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
config = {
    "train_micro_batch_size_per_gpu": 32,
    "gradient_clipping": 0.0,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
    "zero_allow_untested_optimizer": True,
    "gradient_accumulation_steps": 4,
}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

for _ in range(64):
    x = torch.randn(32, 16)
    target = x[:, :4].sin()
    loss = nn.functional.mse_loss(engine(x.bfloat16()).float(), target)
    probe_loss = nn.functional.mse_loss(model.probe(x.bfloat16()).float(), target)
    engine.backward(loss + probe_loss)
    engine.step()
