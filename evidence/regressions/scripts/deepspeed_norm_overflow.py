"""Trains a bf16 regressor under ZeRO-2 with clipping, on data where one corrupt value overflows the gradient norm."""

import cpu_shim  # noqa: F401
import deepspeed
import torch
from torch import nn

deepspeed.init_distributed("gloo")
torch.manual_seed(torch.distributed.get_rank())
model = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
config = {
    "train_micro_batch_size_per_gpu": 32,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
    "zero_allow_untested_optimizer": True,
}
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

features = torch.randn(512, 16)
targets = features[:, :4].sin()
features[70, 5] = 1e24  # a corrupt reading, in the third batch

for x, target in zip(features.split(32), targets.split(32), strict=True):
    loss = nn.functional.huber_loss(engine(x.bfloat16()).float(), target)
    engine.backward(loss)
    engine.step()
