"""Train a class-conditional v-prediction denoiser with Accelerate on two ranks, in bf16 with accumulation."""

import math
import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Denoiser(nn.Module):
    def __init__(self, classes=4, width=48):
        super().__init__()
        self.label = nn.Embedding(classes + 1, width)  # the last row stands for no label
        self.inp = nn.Linear(17, width)
        self.out = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 16))

    def forward(self, x, t, y):
        return self.out(self.inp(torch.cat([x, t], dim=1)) + self.label(y))


def main():
    seed, steps = map(int, sys.argv[1:3])
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    set_seed(seed)
    labels = torch.randint(4, (256,))
    latents = torch.randn(4, 16)[labels] + 0.2 * torch.randn(256, 16)
    loader = DataLoader(TensorDataset(latents, labels), batch_size=16, shuffle=True)
    model = Denoiser()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    set_seed(seed + 1, device_specific=True)

    global_step = 0
    while global_step < steps:
        for x, y in loader:
            with accelerator.accumulate(model):
                t, noise = torch.rand(len(x), 1), torch.randn_like(x)
                alpha, sigma = torch.cos(t * math.pi / 2), torch.sin(t * math.pi / 2)
                y = torch.where(torch.rand(len(y)) < 0.1, 4, y)
                loss = F.mse_loss(model(alpha * x + sigma * noise, t, y), alpha * noise - sigma * x)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                global_step += 1
                accelerator.print(global_step, accelerator.gather(loss.detach()[None]).mean().item())
            if global_step == steps:
                break
    accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    main()
