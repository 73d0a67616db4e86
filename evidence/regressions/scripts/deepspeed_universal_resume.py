"""Trains two parameter groups with AdamW under ZeRO-3, and resumes from a universal checkpoint after two steps."""

import subprocess
import sys
import tempfile

import cpu_shim  # noqa: F401
import deepspeed
import torch
from torch import nn


def build_engine(universal):
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW([{"params": model[0].parameters()}, {"params": model[2].parameters()}], lr=1e-2)
    config = {
        "train_micro_batch_size_per_gpu": 32,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10_000},
        "checkpoint": {"load_universal": universal},
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, steps):
    for _ in range(steps):
        x = torch.randn(32, 16)
        loss = nn.functional.mse_loss(engine(x.bfloat16()).float(), x[:, :4].sin())
        engine.backward(loss)
        engine.step()


deepspeed.init_distributed("gloo")
torch.manual_seed(torch.distributed.get_rank())
engine = build_engine(universal=False)
train(engine, 2)

with tempfile.TemporaryDirectory() as folder:
    engine.save_checkpoint(folder, "sharded")
    convert = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
    subprocess.run([*convert, f"--input_folder={folder}/sharded", f"--output_folder={folder}/universal"], check=True)
    engine = build_engine(universal=True)
    engine.load_checkpoint(folder, "universal")
train(engine, 14)
