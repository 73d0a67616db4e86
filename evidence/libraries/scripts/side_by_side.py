"""Trains one small model for each of several optimizers, taking turns."""

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(builders, steps=30):
    """Each builder makes an optimizer from a model's parameters."""
    torch.manual_seed(0)
    models = [nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4)) for _ in builders]
    optimizers = [build(list(model.to(DEVICE).parameters())) for build, model in zip(builders, models, strict=True)]
    for _ in range(steps):
        for model, optimizer in zip(models, optimizers, strict=True):
            inputs, targets = torch.randn(16, 8, device=DEVICE), torch.randint(4, (16,), device=DEVICE)

            def closure(model=model, inputs=inputs, targets=targets, optimizer=optimizer):
                model.zero_grad()
                with torch.autocast(DEVICE, torch.bfloat16):
                    loss = nn.functional.cross_entropy(model(inputs), targets)
                loss.backward(create_graph=getattr(optimizer, "is_second_order", False))
                return loss

            if isinstance(optimizer, torch.optim.LBFGS):
                optimizer.step(closure)
            else:
                closure()
                optimizer.step()
