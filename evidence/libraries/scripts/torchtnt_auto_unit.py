"""TorchTNT's AutoUnit does the autocast, accumulation and clipping for a classifier."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchtnt.framework.auto_unit import AutoUnit
from torchtnt.framework.train import train


class Unit(AutoUnit):
    def compute_loss(self, state, data):
        scores = self.module(data[0])
        return nn.functional.cross_entropy(scores, data[1]), scores

    def configure_optimizers_and_lr_scheduler(self, module):
        optimizer = torch.optim.RMSprop(module.parameters(), lr=1e-3)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


torch.manual_seed(0)
x = torch.randn(512, 16)
model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
unit = Unit(
    module=model, device=torch.device("cpu"), precision="bf16", gradient_accumulation_steps=2, clip_grad_norm=1.0
)
train(unit, DataLoader(TensorDataset(x, x[:, :4].argmax(1)), batch_size=8), max_epochs=1)
