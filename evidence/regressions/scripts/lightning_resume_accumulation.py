"""A Trainer with two micro-batches to a step resumes from its own checkpoint. It shows which batches make each step."""

import tempfile

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.windows = [0]

    def training_step(self, batch, index):
        self.windows[-1] += 1
        return (self.weight * batch).sum()

    def on_before_optimizer_step(self, optimizer):
        self.windows.append(0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(folder, steps, checkpoint=None):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, every_n_train_steps=2)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, accumulate_grad_batches=2, callbacks=saver, **quiet)
    trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.ones(16, 1)), ckpt_path=checkpoint)
    return saver.best_model_path, model.windows[:-1]


with tempfile.TemporaryDirectory() as folder:
    saved, _ = fit(folder, steps=2)
    print(f"micro-batches in each step after resuming: {fit(folder, 4, saved)[1]}, expected [2, 2]")
