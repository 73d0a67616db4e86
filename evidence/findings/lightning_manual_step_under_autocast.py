"""Under manual optimization, Lightning runs optimizer.step() inside autocast.

Adafactor multiplies its two factored moments as matrices. In fp16 small ones become zero, and the weights NaN.
"""

import sys
from contextlib import nullcontext

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader


class Model(LightningModule):
    def __init__(self, workaround: bool) -> None:
        super().__init__()
        self.automatic_optimization, self.workaround = False, workaround
        self.layer = torch.nn.Linear(2, 2, bias=False)
        torch.nn.init.ones_(self.layer.weight)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adafactor(self.parameters(), lr=0.25)

    def training_step(self, batch: torch.Tensor) -> None:
        self.manual_backward(self.layer(batch).sum() / 1024)
        with torch.autocast("cpu", enabled=False) if self.workaround else nullcontext():
            self.optimizers().step()


def run(workaround: bool = False) -> float:
    """Return a weight of 1 after one step."""
    model, plugin = Model(workaround), MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1024))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    Trainer(accelerator="cpu", plugins=[plugin], max_steps=1, **quiet).fit(model, DataLoader(torch.ones(1, 2)))
    return round(model.layer.weight[0, 0].item(), 4)


observed = run()
print(f"the weight is {observed}, expected 0.75")
if observed == 0.75:
    sys.exit("fault not shown: the step is the fp32 one")
repaired = run(workaround=True)
print(f"workaround (step with autocast off): {repaired}")
assert repaired == 0.75, "the workaround failed"
