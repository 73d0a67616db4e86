"""Trains with Lightning's Trainer. With the word `own_ranks` or `spawn`, the Trainer starts two ranks itself."""

import lightning
import torch
from common import RANKS, WORDS, batches, network


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch, _):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, _):
        self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.Adafactor(self.parameters())


if __name__ == "__main__":
    data = torch.utils.data.DataLoader(list(batches(16)), batch_size=None)
    lightning.Trainer(
        accelerator="cpu",
        devices=2 if WORDS & {"own_ranks", "spawn"} else RANKS,
        strategy="ddp_spawn" if "spawn" in WORDS else "auto",
        precision="bf16-mixed",
        accumulate_grad_batches=3,
        gradient_clip_val=0.5,
        max_epochs=20,
        barebones=True,
    ).fit(Classifier(), data, data)
