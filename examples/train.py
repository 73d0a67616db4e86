"""An ordinary training script: a character model in fp16. With --clip-first, it clips before it unscales."""

import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--clip-first", action="store_true")
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
text = torch.tensor(list(b"the quick brown fox jumps over the lazy dog. " * 40), device=device)
model = nn.Sequential(nn.Embedding(128, 8), nn.Flatten(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 128)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler(device, init_scale=1024)

for step in range(200):
    windows = text[torch.randint(len(text) - 9, (32, 1)) + torch.arange(9)]
    with torch.autocast(device, torch.float16):
        loss = nn.functional.cross_entropy(model(windows[:, :8]), windows[:, 8])
    scaler.scale(loss).backward()
    if not args.clip_first:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
