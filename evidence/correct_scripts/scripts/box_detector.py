"""Train a one-stage detector in fp16 with focal and box losses, a frozen BatchNorm and a mask head left unused."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

LOSS_WEIGHTS = {"loss_cls": 1.0, "loss_box": 5.0}


class Detector(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 12, 3, 2, 1), nn.BatchNorm2d(12), nn.SiLU())
        self.neck = nn.Sequential(nn.Conv2d(12, 16, 3, 2, 1), nn.SiLU())
        self.cls_head, self.box_head = nn.Conv2d(16, classes, 1), nn.Conv2d(16, 4, 1)
        self.mask_head = nn.Conv2d(16, 1, 1)  # this data set has no masks
        nn.init.constant_(self.cls_head.bias, -4.6)

    def forward(self, images, heat, boxes):
        features = self.neck(self.stem(images))
        logits, predicted = self.cls_head(features).float(), self.box_head(features).float().exp()
        p = logits.sigmoid()
        miss = heat * (1 - p) + (1 - heat) * p
        focal = (0.75 - 0.5 * heat) * miss**2 * F.binary_cross_entropy_with_logits(logits, heat, reduction="none")
        positive = heat.amax(1) > 0
        count = positive.sum().clamp(min=1)
        box = F.smooth_l1_loss(predicted.movedim(1, -1)[positive], boxes[positive], beta=0.1, reduction="sum")
        return {"loss_cls": focal.sum() / count, "loss_box": box / (4 * count)}


def scenes(n=4):
    heat = (torch.rand(n, 3, 4, 4) < 0.04).float()
    images = F.interpolate(heat, scale_factor=4) * 2 + 0.3 * torch.randn(n, 3, 16, 16)
    return images, heat, 0.4 + 0.2 * torch.rand(n, 4, 4, 4)


seed, steps = map(int, sys.argv[1:3])
torch.manual_seed(seed)
model = Detector()
model.stem[1].eval().requires_grad_(False)
stem = [p for p in model.stem.parameters() if p.requires_grad]
rest = [p for n, p in model.named_parameters() if not n.startswith("stem")]
optimizer = torch.optim.SGD([{"params": stem, "lr": 1e-3}, {"params": rest}], lr=1e-2, momentum=0.9, weight_decay=1e-4)
scaler = torch.amp.GradScaler("cpu", growth_interval=4)

for iteration in range(steps):
    with torch.autocast("cpu", dtype=torch.float16):
        loss_dict = model(*scenes())
    losses = sum(LOSS_WEIGHTS[name] * value for name, value in loss_dict.items())
    optimizer.zero_grad()
    scaler.scale(losses).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), max_norm=10.0)
    scaler.step(optimizer)
    scaler.update()
    print(iteration, {name: round(value.item(), 3) for name, value in loss_dict.items()}, scaler.get_scale())
