"""Trains a GAN. If wrong, the generator's pass is left in the critic's gradients."""

import torch
from common import WRONG, batches, network

generator, critic = torch.nn.Linear(4, 9), network()
first, second = (torch.optim.Adam(each.parameters()) for each in (critic, generator))
for real, _ in batches():
    fake = generator(torch.randn(8, 4))
    if not WRONG:
        first.zero_grad()
    (critic(fake.detach()).mean() - critic(real).mean()).backward()
    first.step()
    first.zero_grad()
    (-critic(fake).mean()).backward()  # here
    second.step()
    second.zero_grad()
