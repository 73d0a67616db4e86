"""Fine-tunes a bf16 regressor at stage 0 from a checkpoint that it loads with load_optimizer_states=False."""

import tempfile

import cpu_shim  # noqa: F401
import deepspeed
import torch
from torch import nn


def build_engine():
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    config = {
        "train_micro_batch_size_per_gpu": 32,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 0},
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


deepspeed.init_distributed("gloo")
torch.manual_seed(torch.distributed.get_rank())
with tempfile.TemporaryDirectory() as pretrained:
    build_engine().save_checkpoint(pretrained)  # stands for an earlier run
    engine = build_engine()
    engine.load_checkpoint(pretrained, load_optimizer_states=False)

for _ in range(16):
    x = torch.randn(32, 16)
    loss = nn.functional.mse_loss(engine(x.bfloat16()).float(), x[:, :4].sin())
    engine.backward(loss)
    engine.step()
