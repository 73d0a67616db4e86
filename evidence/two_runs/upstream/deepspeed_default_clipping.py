"""An upgrade of DeepSpeed turns clipping on for a configuration that does not name gradient_clipping.

DeepSpeed 0.19.2 does not clip, and 0.19.3 clips to a norm of 1.
The change is https://github.com/deepspeedai/DeepSpeed/pull/8068.
"""

import os
import sys

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1")

import deepspeed
import torch
from torch import nn

# gloo does the work of the shared-memory collectives, which take over a minute to compile.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None

deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config={"train_micro_batch_size_per_gpu": 32})

for step in range(1, 13):
    x = torch.randn(32, 16)
    loss = nn.functional.mse_loss(engine(x), 4 * x[:, :4])
    engine.backward(loss)
    engine.step()
    print(f"step {step} loss {loss.item():.6f}")
