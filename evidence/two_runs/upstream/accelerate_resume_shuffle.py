"""Accelerate's load_state does not restore the seedable sampler's epoch.

A run that resumes after an epoch goes through the shuffle orders again from the first one. The fault is in
Accelerate 1.16.0. The report is https://github.com/huggingface/accelerate/pull/4012.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", required=True, metavar="DIR", help="gets checkpoint-4, from the end of the first epoch")
parser.add_argument("--resume", metavar="CHECKPOINT")
options = parser.parse_args()

set_seed(0)
accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))
inputs = torch.randn(32, 16)
loader = DataLoader(TensorDataset(inputs, inputs[:, :4].sin()), batch_size=8, shuffle=True)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-2), loader)

step = 0
if options.resume:
    accelerator.load_state(options.resume)
    step = 4

while step < 16:
    for x, y in loader:
        loss = nn.functional.mse_loss(model(x), y)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        accelerator.print(f"step {step} loss {loss.item():.6f}")
    if step == 4:
        accelerator.save_state(Path(options.output, "checkpoint-4"))
