"""With bf16-mixed, Lightning's Trainer refuses to clip for a fused optimizer.

The refusal is meant for fp16, where such an optimizer unscales the gradient itself. bf16 has no scaler.
With a limit of 1, a true gradient of 4 must be applied as 1; the first step raises.
"""

import logging
import sys
from math import isclose

import torch
from lightning.pytorch import LightningModule, Trainer

logging.disable(logging.WARNING)


class Model(LightningModule):
    def __init__(self, fused: bool) -> None:
        super().__init__()
        self.fused = fused
        self.linear = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.linear.weight)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return 4 * self.linear(batch).float().sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1.0, fused=self.fused)


def run(fused: bool) -> float:
    """Return the applied gradient."""
    model = Model(fused)
    trainer = Trainer(accelerator="cpu", precision="bf16-mixed", gradient_clip_val=1.0, max_epochs=1, barebones=True)
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(1, 1)))
    return -model.linear.weight.item()


try:
    applied = run(fused=True)
except RuntimeError as error:
    print(f"expected an applied gradient of 1, and got: {error}")
    if "does not allow for gradient clipping" not in str(error):
        raise
else:
    sys.exit(f"fault not shown: the applied gradient is {applied:.4g}")
repaired = run(fused=False)
print(f"workaround (fused=False): {repaired:.4g}")
assert isclose(repaired, 1, rel_tol=1e-4), "the workaround failed"
