"""Under Lightning Fabric's DeepSpeed strategy, optimizer.step() bypasses the DeepSpeed engine.

It steps the ZeRO optimizer directly, so the engine never counts a micro-batch. With
gradient_accumulation_steps=2, stages 1 and 2 raise, and stage 3 updates the weights on every call. Each
micro-batch has the gradient 1 and SGD runs at lr 1, so the weight must fall by 1 after every second one.
"""

import logging
import os
import sys

os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0")

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_fp32_param
from lightning.fabric import Fabric
from lightning.fabric.accelerators import CPUAccelerator
from lightning.fabric.strategies import DDPStrategy, DeepSpeedStrategy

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


def run(stage: int, how: str) -> list[float] | str:
    """Return the weight after each of four micro-batches, or the error that the step raised."""
    config = {
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1024},
        "zero_allow_untested_optimizer": True,
        "fp16": {"enabled": True, "initial_scale_power": 4},
    }
    strategy = CPUDeepSpeed(config=config, process_group_backend="gloo")
    fabric = Fabric(accelerator=IndexedCPU(), devices=1, strategy=strategy, precision="16-mixed")
    fabric.launch()
    linear = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(linear.weight)
    model, optimizer = fabric.setup(linear, torch.optim.SGD(linear.parameters(), lr=1.0))
    weights = []
    for index in range(4):
        fabric.backward(model(torch.ones(1, 1)).sum())
        if how == "engine":
            fabric.strategy.model.step()
        elif how == "every micro-batch" or index % 2:
            try:
                optimizer.step()
            except KeyError as error:
                return repr(error)
            optimizer.zero_grad()
        weights.append(safe_get_full_fp32_param(linear.weight).item())
    return weights


expected = [0.0, -1.0, -1.0, -2.0]
observed = {}
for stage in (1, 2, 3):
    for how in ("every micro-batch", "every second micro-batch"):
        observed[stage, how] = run(stage, how)
        print(f"stage {stage}, optimizer.step() on {how}: {observed[stage, how]}, expected {expected}")
    repaired = run(stage, "engine")
    print(f"stage {stage}, workaround (step the engine): {repaired}")
    assert repaired == expected, "the workaround failed"
if not isinstance(observed[2, "every micro-batch"], str):
    sys.exit("fault not shown: stage 2 does not raise")
if observed[3, "every micro-batch"] != [-0.5, -1.0, -1.5, -2.0]:
    sys.exit("fault not shown: stage 3 does not step on every micro-batch")
