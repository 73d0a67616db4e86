"""torchao trains linear layers in fp8, which it emulates on a CPU."""

import dataclasses

import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training


def block(recipe):
    layers = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32))
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    return convert_to_float8_training(layers, config=config)


torch.manual_seed(0)
model = nn.Sequential(block("tensorwise"), block("rowwise"), nn.Linear(32, 8))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(30):
    with torch.autocast("cpu", torch.bfloat16):
        loss = nn.functional.cross_entropy(model(torch.randn(64, 32)), torch.randint(8, (64,)))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
