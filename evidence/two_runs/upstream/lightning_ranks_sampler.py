"""Lightning keeps the order of a custom sampler on one rank, and shuffles it on two.

A curriculum that goes from small inputs to large ones is lost. The fault is in Lightning 2.6.6.
The report is https://github.com/Lightning-AI/pytorch-lightning/issues/21447.
"""

import os

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset


class SmallestFirst(Sampler):
    def __init__(self, inputs):
        self.order = inputs.norm(dim=1).argsort().tolist()

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        return iter(self.order)


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))

    def training_step(self, batch):
        x, y = batch
        loss = nn.functional.mse_loss(self.layers(x), y)
        mean = self.all_gather(loss.detach()).mean()
        self.print(f"step {self.global_step + 1} loss {mean.item():.6f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


ranks = int(os.environ.get("WORLD_SIZE", 1))
lightning.seed_everything(0)
inputs = torch.randn(128, 16)
loader = DataLoader(TensorDataset(inputs, inputs[:, :4].sin()), batch_size=8 // ranks, sampler=SmallestFirst(inputs))
trainer = lightning.Trainer(
    accelerator="cpu", devices=ranks, max_steps=12, enable_checkpointing=False, logger=False, enable_progress_bar=False
)
trainer.fit(Regressor(), loader)
