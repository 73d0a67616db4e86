"""Train a convolutional LSTM recogniser with CTC under Lightning in bf16, keeping the LSTM in fp32."""

import sys
import tempfile

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Recogniser(L.LightningModule):
    def __init__(self, mels=13, letters=9):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(mels, 24, 5, 2, 2), nn.BatchNorm1d(24), nn.Hardtanh(0, 20))
        self.lstm = nn.LSTM(24, 16, bidirectional=True)
        self.classifier = nn.Linear(32, letters)

    def ctc(self, audio, transcripts, lengths):
        frames = self.front(audio).permute(2, 0, 1)
        with torch.autocast("cpu", enabled=False):
            frames, _ = self.lstm(frames.float())
        log_probs = self.classifier(frames).float().log_softmax(-1)
        return F.ctc_loss(log_probs, transcripts, torch.full_like(lengths, len(frames)), lengths, zero_infinity=True)

    def training_step(self, batch, batch_idx):
        loss = self.ctc(*batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.ctc(*batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=max(10, self.trainer.max_steps))
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


def utterances(n, sounds):
    transcripts, lengths = torch.randint(1, 9, (n, 5)), torch.randint(2, 6, (n,))
    transcripts[torch.arange(5) >= lengths[:, None]] = 0
    audio = sounds[transcripts].repeat_interleave(6, dim=1).mT
    return TensorDataset(audio + 0.3 * torch.randn_like(audio), transcripts, lengths)


seed, steps = map(int, sys.argv[1:3])
L.seed_everything(seed)
sounds = torch.randn(9, 13)
with tempfile.TemporaryDirectory() as root:
    trainer = L.Trainer(
        accelerator="cpu",
        precision="bf16-mixed",
        max_steps=steps,
        accumulate_grad_batches=2,
        gradient_clip_val=5.0,
        default_root_dir=root,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Recogniser(), DataLoader(utterances(48, sounds), 6, shuffle=True), DataLoader(utterances(6, sounds), 6))
    print(trainer.global_step, trainer.callback_metrics)
