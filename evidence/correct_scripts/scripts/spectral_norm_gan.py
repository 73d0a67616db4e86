"""Train a conditional hinge GAN with spectral normalisation through Lightning's manual optimization."""

import sys

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm


class ProjectionDiscriminator(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(spectral_norm(nn.Linear(20, 40)), nn.ReLU(), spectral_norm(nn.Linear(40, 24)))
        self.score = spectral_norm(nn.Linear(24, 1))
        self.embed = spectral_norm(nn.Embedding(5, 24))

    def forward(self, x, y):
        h = F.relu(self.features(x))
        return self.score(h).squeeze(1) + (self.embed(y) * h).sum(1)


class HingeGAN(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(13, 40), nn.BatchNorm1d(40), nn.ReLU(), nn.Linear(40, 20))
        self.discriminator = ProjectionDiscriminator()

    def forward(self, y):
        return self.generator(torch.cat([torch.randn(len(y), 8), F.one_hot(y, 5)], 1))

    def training_step(self, batch, batch_idx):
        x, y = batch
        opt_g, opt_d = self.optimizers()

        self.toggle_optimizer(opt_g)
        g_loss = -self.discriminator(self(y), y).mean()
        self.manual_backward(g_loss)
        opt_g.step()
        opt_g.zero_grad()
        self.untoggle_optimizer(opt_g)

        self.toggle_optimizer(opt_d)
        d_loss = F.relu(1 - self.discriminator(x, y)).mean() + F.relu(1 + self.discriminator(self(y), y)).mean()
        self.manual_backward(d_loss)
        opt_d.step()
        opt_d.zero_grad()
        self.untoggle_optimizer(opt_d)
        print(f"{batch_idx}: g_loss {g_loss.item():.3f}, d_loss {d_loss.item():.3f}")

    def configure_optimizers(self):
        opt_g = torch.optim.Adam(self.generator.parameters(), lr=1e-4, betas=(0.0, 0.9))
        return opt_g, torch.optim.Adam(self.discriminator.parameters(), lr=4e-4, betas=(0.0, 0.9))


seed, steps = map(int, sys.argv[1:3])
pl.seed_everything(seed)
labels = torch.randint(5, (steps * 24,))
dataset = torch.utils.data.TensorDataset(torch.randn(5, 20)[labels] + 0.3 * torch.randn(len(labels), 20), labels)
trainer = pl.Trainer(accelerator="cpu", precision="bf16-mixed", max_epochs=1, barebones=True)
trainer.fit(HingeGAN(), torch.utils.data.DataLoader(dataset, batch_size=24))
