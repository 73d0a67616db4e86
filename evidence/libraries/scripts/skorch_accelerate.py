"""A true fault: skorch's AccelerateMixin clears gradients before a window's last batch, so only that batch counts."""

import accelerate
import skorch
import torch
from skorch.hf import AccelerateMixin
from torch import nn


class AcceleratedClassifier(AccelerateMixin, skorch.NeuralNetClassifier):
    pass


torch.manual_seed(0)
x = torch.randn(1024, 16)
net = AcceleratedClassifier(
    nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)),
    criterion=nn.CrossEntropyLoss,
    accelerator=accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4),
    lr=0.05,
    batch_size=8,
    max_epochs=1,
    train_split=None,
)
net.fit(x.numpy(), x[:, :4].argmax(1).numpy())
