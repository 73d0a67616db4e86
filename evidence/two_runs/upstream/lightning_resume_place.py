"""Lightning resumes inside an epoch with the right batch count, but reads the data from its start again.

It trains on the epoch's first rows twice and leaves out its last ones. Lightning warns that results can be unreliable.
The fault is in Lightning 2.6.6. The report is https://github.com/Lightning-AI/pytorch-lightning/issues/19764.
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
        self.print(f"step {self.global_step + 1} loss {loss.item():.6f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", required=True, metavar="DIR", help="gets step=4.ckpt, from the first epoch")
parser.add_argument("--resume", metavar="CHECKPOINT")
options = parser.parse_args()

lightning.seed_everything(0)
inputs = torch.randn(128, 16)
loader = DataLoader(TensorDataset(inputs, inputs[:, :4].sin()), batch_size=8)
checkpoints = ModelCheckpoint(options.output, filename="{step}", every_n_train_steps=4, save_top_k=-1)
trainer = lightning.Trainer(
    accelerator="cpu", max_steps=16, callbacks=[checkpoints], logger=False, enable_progress_bar=False
)
trainer.fit(Regressor(), loader, ckpt_path=options.resume)
