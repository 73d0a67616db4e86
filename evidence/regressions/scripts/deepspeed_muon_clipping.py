"""Trains a regressor with Muon under ZeRO-2, with a clipping limit of 1 that its gradients stay below."""

import cpu_shim  # noqa: F401
import deepspeed
import torch
from torch import nn

deepspeed.init_distributed("gloo")
torch.manual_seed(torch.distributed.get_rank())
model = nn.Sequential(nn.Linear(16, 32, bias=False), nn.Tanh(), nn.Linear(32, 4, bias=False))
config = {
    "train_micro_batch_size_per_gpu": 32,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000, "reduce_scatter": False},
    "optimizer": {"type": "Muon", "params": {"lr": 0.02}},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

for _ in range(16):
    x = torch.randn(32, 16)
    loss = nn.functional.mse_loss(engine(x), 0.5 * x[:, :4].sin())
    engine.backward(loss)
    engine.step()
