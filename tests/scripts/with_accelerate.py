"""Trains with Accelerate in fp16, which on a CPU is fp32 unless it is switched on by hand, as it is if right."""

import torch
from accelerate import Accelerator
from common import WORDS, WRONG, batches, network

accelerator = Accelerator(cpu=True, mixed_precision="fp16", gradient_accumulation_steps=3)
if not WRONG:
    accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", 1024)
net = network()
adam = torch.optim.AdamW(net.parameters(), fused="fused" in WORDS)
model, optimizer, scheduler = accelerator.prepare(net, adam, torch.optim.lr_scheduler.ExponentialLR(adam, 0.9))
for x, y in batches():
    with accelerator.accumulate(model):
        accelerator.backward(torch.nn.functional.cross_entropy(model(x), y))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
