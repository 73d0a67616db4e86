"""Trains two regressors side by side in fp16, with two optimizers that share Accelerate's one loss scaler."""

import torch
from accelerate import Accelerator
from torch import nn

accelerator = Accelerator(cpu=True, mixed_precision="fp16")
# On CPU, Accelerate turns fp16 off; these two attributes are what it sets on a GPU.
accelerator.native_amp = True
accelerator.scaler = torch.amp.GradScaler("cpu")

torch.manual_seed(0)
models = [nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)) for _ in range(2)]
optimizers = [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9) for model in models]
sine, cosine, *optimizers = accelerator.prepare(*models, *optimizers)

for _ in range(16):
    x = torch.randn(32, 16)
    accelerator.backward(nn.functional.mse_loss(sine(x), x[:, :4].sin()))
    accelerator.backward(nn.functional.mse_loss(cosine(x), x[:, :4].cos()))
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
