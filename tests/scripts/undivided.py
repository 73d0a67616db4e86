"""Starts the backward pass itself while Accelerate accumulates, and if wrong does not divide."""

import torch
from accelerate import Accelerator
from common import WRONG, batches, network

accelerator, net = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=4), network()
model, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters()))
for x, y in batches():
    with accelerator.accumulate(model):
        loss = torch.nn.functional.cross_entropy(model(x), y)
        (loss if WRONG else loss / 4).backward()  # here
        optimizer.step()
        optimizer.zero_grad()
