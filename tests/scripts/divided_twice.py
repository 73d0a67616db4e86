"""Weighs its loss under Accelerate, or if wrong divides it by the count that Accelerate divides by too."""

import torch
from accelerate import Accelerator
from common import WRONG, batches, network

accelerator, net = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=4), network()
model, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters()))
for x, y in batches():
    with accelerator.accumulate(model):
        loss = torch.nn.functional.cross_entropy(model(x), y)
        accelerator.backward(loss / 4 if WRONG else 0.25 * loss)  # here
        optimizer.step()
        optimizer.zero_grad()
