"""Trains a regressor on six micro-batches an epoch at four a step, so every second step has only two."""

import sys
import tempfile

import torch

sys.modules["kernels"] = None  # old releases of transformers fail to import beside a current one
import transformers  # noqa: E402


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4))

    def forward(self, features, labels):
        return {"loss": torch.nn.functional.mse_loss(self.body(features), labels)}


transformers.set_seed(0)
model = Regressor()
dataset = [{"features": x, "labels": 0.5 * x[:4].sin()} for x in torch.randn(24, 16)]

with tempfile.TemporaryDirectory() as output:
    arguments = transformers.TrainingArguments(
        output,
        use_cpu=True,
        bf16=True,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=4,
        learning_rate=1e-3,
        max_steps=12,
        save_strategy="no",
        report_to=[],
    )
    transformers.Trainer(model, arguments, train_dataset=dataset).train()
