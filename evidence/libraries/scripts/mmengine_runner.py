"""MMEngine's Runner trains through an optimizer wrapper that accumulates and clips."""

import torch
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(BaseModel):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 4))

    def forward(self, inputs, labels, mode):
        scores = self.layers(inputs)
        return {"loss": nn.functional.cross_entropy(scores, labels)} if mode == "loss" else scores


torch.manual_seed(0)
x = torch.randn(512, 16)
Runner(
    Classifier(),
    work_dir="out",
    train_dataloader=DataLoader(TensorDataset(x, x[:, :4].argmax(1)), batch_size=8, shuffle=True),
    train_cfg={"by_epoch": True, "max_epochs": 1},
    optim_wrapper={
        "optimizer": {"type": "AdamW", "lr": 1e-2, "weight_decay": 0.01},
        "paramwise_cfg": {"norm_decay_mult": 0.0},
        "accumulative_counts": 2,
        "clip_grad": {"max_norm": 1.0},
    },
    param_scheduler={"type": "LinearLR", "start_factor": 0.1, "by_epoch": False, "end": 10},
    randomness={"seed": 0},
).train()
