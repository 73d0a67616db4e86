"""Segment discs with a U-Net in fp16, using cross-entropy plus Dice, RMSprop and checkpointed blocks."""

import sys

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint


def double_conv(a, b):
    return nn.Sequential(
        nn.Conv2d(a, b, 3, padding=1), nn.GroupNorm(2, b), nn.ReLU(), nn.Conv2d(b, b, 3, padding=1), nn.ReLU()
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.bottom, self.merge = double_conv(1, 6), double_conv(6, 12), double_conv(12, 6)
        self.up = nn.ConvTranspose2d(12, 6, 2, stride=2)
        self.outc = nn.Conv2d(6, 1, 1)

    def forward(self, x):
        skip = self.down(x)
        x = self.up(checkpoint(self.bottom, F.max_pool2d(skip, 2), use_reentrant=False))
        return self.outc(checkpoint(self.merge, torch.cat([skip, x], 1), use_reentrant=False))


def discs(n, size=12):
    cy, cx = torch.rand(2, n, 1, 1, 1) * size
    masks = ((torch.arange(size)[:, None] - cy) ** 2 + (torch.arange(size) - cx) ** 2 < 14).float()
    return masks + 0.5 * torch.randn_like(masks), masks


def dice(probs, masks):
    return (2 * (probs * masks).sum() + 1) / (probs.sum() + masks.sum() + 1)


seed, steps = map(int, sys.argv[1:3])
torch.manual_seed(seed)
model = UNet()
optimizer = optim.RMSprop(model.parameters(), lr=3e-4, momentum=0.9, weight_decay=1e-8, foreach=True)
plateau = optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=2)
grad_scaler = torch.amp.GradScaler("cpu")
val_images, val_masks = discs(4)

for step in range(1, steps + 1):
    images, masks = discs(4)
    with torch.autocast("cpu", dtype=torch.float16):
        logits = model(images)
        loss = F.binary_cross_entropy_with_logits(logits, masks)
        loss += 1 - dice(logits.float().sigmoid(), masks)
    optimizer.zero_grad(set_to_none=True)
    grad_scaler.scale(loss).backward()
    grad_scaler.step(optimizer)
    grad_scaler.update()
    if step % 3 == 0:
        with torch.inference_mode():
            score = dice(model(val_images).sigmoid(), val_masks).item()
        plateau.step(score)
        print(f"step {step}: loss {loss.item():.3f}, validation Dice {score:.3f}")
