"""Trains one of the small models in plain PyTorch, on a GPU."""

import argparse
from functools import partial

import models
import torch

MODELS = {
    "gpt": models.Gpt,
    "flash_attn": models.FlashGpt,
    "bert": models.Bert,
    "resnet": models.ResNet,
    "lstm": models.Lstm,
    "lstm_with_dropout": partial(models.Lstm, 0.2),
    "unet": models.UNet,
}
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": None}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", choices=MODELS)
parser.add_argument("precision", choices=DTYPES)
parser.add_argument("--tf32", action="store_true", help="allow TF32 in matrix products too")
parser.add_argument("--compile", action="store_true", help="compile the model, which the emulator cannot")
parser.add_argument("--halve", action="store_true", help="halve the gradient of one weight")
options = parser.parse_args()

torch.manual_seed(0)
if options.tf32:
    torch.set_float32_matmul_precision("high")
device, dtype = torch.device("cuda"), DTYPES[options.precision]
model = MODELS[options.model]().to(device)
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler(init_scale=1024, enabled=dtype == torch.float16)
if options.halve:
    fault = models.halve_gradient(next(model.first.parameters()))
if options.compile:
    model = torch.compile(model)
for _ in range(20):
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        loss = model(device)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
