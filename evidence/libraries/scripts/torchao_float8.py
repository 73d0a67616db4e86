"""torchao trains linear layers in fp8, which it emulates where there are no fp8 kernels."""

import dataclasses

import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_KERNELS = bool(torch.version.cuda) and DEVICE == "cuda" and torch.cuda.get_device_capability() >= (8, 9)


def block(recipe):
    layers = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32))
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=not HAS_KERNELS)
    return convert_to_float8_training(layers, config=config)


torch.manual_seed(0)
model = nn.Sequential(block("tensorwise"), block("rowwise"), nn.Linear(32, 8)).to(DEVICE)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(30):
    inputs, targets = torch.randn(64, 32, device=DEVICE), torch.randint(8, (64,), device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = nn.functional.cross_entropy(model(inputs), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
