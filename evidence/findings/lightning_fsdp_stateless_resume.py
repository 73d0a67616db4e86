"""Lightning's Trainer under FSDP cannot resume with an optimizer that has no state, as SGD without momentum.

It looks at the first key of the saved state, to learn how the weights are named.
"""

import logging
import os
import sys
import tempfile
import warnings

os.environ["LOCAL_RANK"] = "0"

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator
from lightning.pytorch.strategies import FSDPStrategy
from torch.distributed.fsdp import FullyShardedDataParallel

torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
logging.disable(logging.WARNING)
warnings.simplefilter("ignore")


class CpuAsCuda(CPUAccelerator, CUDAAccelerator):  # passes the Trainer's check for a GPU
    def setup(self, trainer: Trainer) -> None:
        pass


class CpuFsdp(FSDPStrategy):
    def _setup_model(self, model: torch.nn.Module) -> torch.nn.Module:
        return super()._setup_model(FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs))


class Model(LightningModule):
    def __init__(self, momentum: float) -> None:
        super().__init__()
        self.linear, self.momentum = torch.nn.Linear(1, 1), momentum

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.linear(batch).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=self.momentum)


def fit(momentum: float, epochs: int, checkpoint: str | None = None) -> Trainer:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(accelerator=CpuAsCuda(), devices=1, strategy=CpuFsdp(), max_epochs=epochs, **quiet)
    trainer.fit(Model(momentum), torch.utils.data.DataLoader(torch.ones(1, 1)), ckpt_path=checkpoint)
    return trainer


def run(momentum: float) -> str:
    with tempfile.TemporaryDirectory() as folder:
        fit(momentum, epochs=1).save_checkpoint(f"{folder}/last.ckpt")
        try:
            fit(momentum, epochs=2, checkpoint=f"{folder}/last.ckpt")
        except IndexError as error:
            return f"IndexError: {error}"
    return "resumed"


observed = run(momentum=0)
print(f"observed {observed}, expected resumed")
if observed == "resumed":
    sys.exit("fault not shown: the load does not raise")
repaired = run(momentum=1e-30)
print(f"workaround (a momentum too small to matter): {repaired}")
assert repaired == "resumed", "the workaround failed"
