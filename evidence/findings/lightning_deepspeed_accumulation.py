"""Lightning's Trainer over DeepSpeed divides the loss by accumulate_grad_batches twice.

The Trainer divides it, and engine.backward() divides it again. Each micro-batch has the gradient 1 and SGD
runs at lr 1, so one step must move the weight by 1 whatever the accumulation.
"""

import logging
import os
import sys

os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0")

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_fp32_param
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import DeepSpeedPrecision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

# One CPU rank: allow fp16 on any CPU, and do not compile the shared-memory collectives.
get_accelerator().is_fp16_supported = lambda: True
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
deepspeed.init_distributed("gloo")
logging.disable(logging.WARNING)


class CPUDeepSpeed(DeepSpeedStrategy):
    setup_environment = DDPStrategy.setup_environment  # without the check for CUDA


class IndexedCPU(CPUAccelerator):
    @staticmethod
    def get_parallel_devices(devices: int) -> list[torch.device]:
        return [torch.device("cpu", 0)]


class DivideOnce(DeepSpeedPrecision):
    def backward(self, tensor: torch.Tensor, model: LightningModule, optimizer: object) -> None:
        super().backward(tensor, model, optimizer, scale_wrt_gas=False)


class Model(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.linear.weight)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.linear(batch).float().sum()

    def on_train_end(self) -> None:
        self.applied = -safe_get_full_fp32_param(self.linear.weight).item()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1.0)


def run(stage: int, accumulation: int, plugin: type[DeepSpeedPrecision] = DeepSpeedPrecision) -> float:
    """Return the gradient applied by one optimizer step."""
    model = Model()
    Trainer(
        accelerator=IndexedCPU(),
        devices=1,
        strategy=CPUDeepSpeed(
            stage=stage, initial_scale_power=4, reduce_bucket_size=1024, process_group_backend="gloo"
        ),
        plugins=[plugin("16-mixed")],
        accumulate_grad_batches=accumulation,
        max_epochs=1,
        barebones=True,
    ).fit(model, torch.utils.data.DataLoader(torch.ones(accumulation, 1)))
    return model.applied


for stage in (1, 2, 3):
    control, applied = run(stage, 1), run(stage, 4)
    print(f"stage {stage}: applied gradient {applied} with accumulation 4, {control} without, expected 1.0")
    if (control, applied) != (1.0, 0.25):
        sys.exit(f"fault not shown at stage {stage}: the gradient is not divided twice")
    repaired = run(stage, 4, DivideOnce)
    print(f"stage {stage}, workaround (scale_wrt_gas=False): {repaired}")
    assert repaired == 1.0, "the workaround failed"
