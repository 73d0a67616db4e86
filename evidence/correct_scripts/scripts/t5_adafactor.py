"""Train a tiny T5 to fill in spans with Adafactor, in bf16 autocast driven by Fabric."""

import sys

import torch
from lightning.fabric import Fabric
from transformers import T5Config, T5ForConditionalGeneration

SENTINEL, EOS, MICRO_BATCHES = 2, 1, 2


def corrupt_spans(batch_size=6, length=14, span=3):
    text = 3 + (torch.randint(60, (batch_size, 1)) + torch.arange(length)) % 60
    start = int(torch.randint(1, length - span, ()))
    sentinel, eos = torch.full((batch_size, 1), SENTINEL), torch.full((batch_size, 1), EOS)
    inputs = torch.cat([text[:, :start], sentinel, text[:, start + span :], eos], dim=1)
    return {"input_ids": inputs, "labels": torch.cat([sentinel, text[:, start : start + span], eos], dim=1)}


seed, steps = map(int, sys.argv[1:3])
fabric = Fabric(accelerator="cpu", devices=1, precision="bf16-mixed")
fabric.seed_everything(seed)

config = T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, decoder_start_token_id=0)
model = T5ForConditionalGeneration(config)
model, optimizer = fabric.setup(model, torch.optim.Adafactor(model.parameters(), lr=1e-2))
model.train()

for iteration in range(1, steps * MICRO_BATCHES + 1):
    accumulating = iteration % MICRO_BATCHES != 0
    with fabric.no_backward_sync(model, enabled=accumulating):
        loss = model(**corrupt_spans()).loss
        fabric.backward(loss / MICRO_BATCHES)
    if not accumulating:
        optimizer.step()
        optimizer.zero_grad()
        fabric.print(f"step {iteration // MICRO_BATCHES}: loss {loss.item():.4f}")
