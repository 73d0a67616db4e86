"""Trains a classifier that returns its loss and its logits under ZeRO-2, with accumulation and loss.backward()."""

import cpu_shim  # noqa: F401
import deepspeed
import torch
from torch import nn


class Classifier(nn.Sequential):
    def forward(self, x, labels):
        logits = super().forward(x)
        return nn.functional.cross_entropy(logits.float(), labels), logits


deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = Classifier(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
config = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": 4,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
for _ in range(64):
    x = torch.randn(8, 16)
    loss, _ = engine(x.bfloat16(), x[:, :4].argmax(1))
    loss.backward()
    engine.step()
