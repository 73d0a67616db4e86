"""Trains two tasks in turn under ZeRO-3, so each task's head is idle in the step after it was used."""

import cpu_shim  # noqa: F401
import deepspeed
import torch
from torch import nn


class TwoTasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(16, 32), nn.Tanh())
        self.heads = nn.ModuleList(nn.Linear(32, 4) for _ in range(2))

    def forward(self, x, task):
        return self.heads[task](self.trunk(x))


deepspeed.init_distributed("gloo")
torch.manual_seed(torch.distributed.get_rank())
model = TwoTasks()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
config = {
    "train_micro_batch_size_per_gpu": 32,
    "gradient_clipping": 0.0,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000},
    "zero_allow_untested_optimizer": True,
}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

for step in range(16):
    task = step % 2
    x = torch.randn(32, 16)
    target = x[:, :4].cos() if task else x[:, :4].sin()
    loss = nn.functional.mse_loss(engine(x.bfloat16(), task).float(), target)
    engine.backward(loss)
    engine.step()
