"""Trains an fp16 regressor on two FSDP1 ranks with fused AdamW, and unscales the gradients to clip them."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

dist.init_process_group("gloo")
torch.manual_seed(0)
model = FullyShardedDataParallel(
    nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)),
    mixed_precision=MixedPrecision(param_dtype=torch.float16, reduce_dtype=torch.float32),
    device_id=torch.device("cpu"),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
scaler = ShardedGradScaler("cpu")

torch.manual_seed(1 + dist.get_rank())
for _ in range(16):
    x = torch.randn(32, 16)
    loss = nn.functional.mse_loss(model(x).float(), x[:, :4].sin())
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    model.clip_grad_norm_(1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
dist.destroy_process_group()
