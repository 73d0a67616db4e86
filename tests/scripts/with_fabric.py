"""Trains with Fabric in fp16."""

import lightning
import torch
from common import RANKS, batches, network
from lightning.fabric.plugins import MixedPrecision

precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1024))
fabric = lightning.Fabric(accelerator="cpu", devices=RANKS, plugins=precision)
fabric.launch()
net = network()
model, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters()))
for index, (x, y) in enumerate(batches()):
    with fabric.no_backward_sync(model, enabled=index % 2 == 0):
        fabric.backward(torch.nn.functional.cross_entropy(model(x), y) / 2)
    if index % 2:
        fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()
        optimizer.zero_grad()
