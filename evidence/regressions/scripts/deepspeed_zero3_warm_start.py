"""Fine-tunes a regressor under ZeRO-3 from a checkpoint that it loads with load_module_only=True."""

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
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000},
        "zero_allow_untested_optimizer": True,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


deepspeed.init_distributed("gloo")
torch.manual_seed(torch.distributed.get_rank())
with tempfile.TemporaryDirectory() as pretrained:
    build_engine().save_checkpoint(pretrained)  # stands for an earlier run
    engine = build_engine()
    engine.load_checkpoint(pretrained, load_module_only=True)

for _ in range(16):
    x = torch.randn(32, 16)
    loss = nn.functional.mse_loss(engine(x.bfloat16()).float(), x[:, :4].sin())
    engine.backward(loss)
    engine.step()
