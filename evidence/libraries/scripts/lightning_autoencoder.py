"""Lightning's Trainer fits a variational autoencoder, after its sanity check on validation data."""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 8))
        self.decoder = nn.Sequential(nn.Linear(4, 32), nn.SiLU(), nn.Linear(32, 16))

    def training_step(self, batch):
        mean, log_variance = self.encoder(batch).float().chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        divergence = (mean**2 + log_variance.exp() - 1 - log_variance).mean() / 2
        return nn.functional.mse_loss(self.decoder(code), batch) + 0.1 * divergence

    def validation_step(self, batch):
        self.log("validation", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="cpu",
    precision="bf16-mixed",
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    max_epochs=1,
    enable_progress_bar=False,
)
trainer.fit(
    Autoencoder(), DataLoader(torch.randn(512, 16), batch_size=8), DataLoader(torch.randn(32, 16), batch_size=8)
)
