"""Lightning's schedule is an epoch ahead after a resume, if validation does not run in every epoch.

The fault is in Lightning 2.4.0, and 2.5.0 does not have it.
The report is https://github.com/Lightning-AI/pytorch-lightning/issues/20495.
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))

    def training_step(self, batch):
        x, y = batch
        loss = nn.functional.mse_loss(self.layers(x), y)
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.print(f"step {self.global_step + 1} loss {loss.item():.6f} lr {rate:.6f}")
        return loss

    def validation_step(self, batch):
        x, y = batch
        self.log("validation_loss", nn.functional.mse_loss(self.layers(x), y))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, T_0=8)]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", required=True, metavar="DIR", help="gets step=4.ckpt, from the end of the second epoch")
parser.add_argument("--resume", metavar="CHECKPOINT")
options = parser.parse_args()

lightning.seed_everything(0)
training, validation = (DataLoader(TensorDataset(x, x[:, :4].sin()), batch_size=8) for x in torch.randn(2, 16, 16))
trainer = lightning.Trainer(
    accelerator="cpu",
    max_epochs=8,
    check_val_every_n_epoch=2,
    callbacks=[ModelCheckpoint(options.output, filename="{step}", save_top_k=-1)],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(Regressor(), training, validation, ckpt_path=options.resume)
