"""With manual optimization and 16-mixed, Lightning's clip_gradients() clips the scaled gradient.

The gradient is unscaled later, inside optimizer.step(), so the effective limit is gradient_clip_val / scale.
With a limit of 1, a true gradient of 0.25 must pass unchanged; what reaches SGD is 1/65536.
"""

import logging
import sys
from math import isclose

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision

logging.disable(logging.WARNING)


class Model(LightningModule):
    def __init__(self, limit: float, workaround: bool) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.limit, self.workaround = limit, workaround
        self.linear = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.linear.weight)

    def training_step(self, batch: torch.Tensor) -> None:
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(0.25 * self.linear(batch).float().sum())
        if not self.workaround:
            self.clip_gradients(optimizer, gradient_clip_val=self.limit, gradient_clip_algorithm="norm")
        optimizer.step()

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.workaround:  # this hook runs after unscaling
            self.clip_gradients(optimizer, gradient_clip_val=self.limit, gradient_clip_algorithm="norm")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1.0)


def run(limit: float, fp16: bool = True, workaround: bool = False) -> float:
    """Return the applied gradient."""
    model = Model(limit, workaround)
    # On CPU, precision="16-mixed" falls back to bf16; this plugin gives fp16 with a scaler.
    plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))] if fp16 else None
    trainer = Trainer(accelerator="cpu", plugins=plugins, max_epochs=1, barebones=True)
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(1, 1)))
    return -model.linear.weight.item()


for limit in (1.0, 0.125):
    applied, expected = run(limit), run(limit, fp16=False)
    print(f"limit {limit}: applied gradient {applied:.4g}, expected {expected:.4g} as in fp32")
    if not isclose(applied, limit / 65536, rel_tol=1e-4):
        sys.exit("fault not shown: the gradient is not clipped to limit/scale")
    repaired = run(limit, workaround=True)
    print(f"workaround (clip in on_before_optimizer_step): {repaired:.4g}")
    assert isclose(repaired, expected, rel_tol=1e-4), "the workaround failed"
