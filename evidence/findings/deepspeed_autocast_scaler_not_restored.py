"""DeepSpeed's torch_autocast fp16 mode leaves its GradScaler out of the checkpoint.

After save_checkpoint() and load_checkpoint() the scale is back at 65536 and the growth counter at 0. The true
gradient is 1, which overflows fp16 at that scale, so the resumed run skips a step that it should take.
"""

import logging
import os
import sys
import tempfile

os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0")

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.utils import safe_get_full_fp32_param

# One CPU rank: allow fp16 on any CPU, and do not compile the shared-memory collectives.
get_accelerator().is_fp16_supported = lambda: True
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
deepspeed.init_distributed("gloo")
logging.disable(logging.WARNING)


def build(stage: int) -> tuple[deepspeed.DeepSpeedEngine, torch.amp.GradScaler]:
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1024},
        "zero_allow_untested_optimizer": True,
        "torch_autocast": {"enabled": True, "dtype": "float16"},
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    return (
        engine,
        engine.optimizer.torch_autocast_gradscaler if stage else engine.torch_autocast_z0_gradscaler,
    )


def step(engine: deepspeed.DeepSpeedEngine, scaler: torch.amp.GradScaler) -> tuple[float, int, float]:
    """Return the scale and the growth counter before a step, and the weight after it."""
    state = scaler.state_dict()
    engine.backward(engine(torch.ones(1, 1)).float().sum())
    engine.step()
    weight = engine.module.weight
    master = safe_get_full_fp32_param(weight) if engine.zero_optimization() else weight
    return state["scale"], state["_growth_tracker"], master.item()


for stage in range(4):
    with tempfile.TemporaryDirectory() as directory:
        engine, scaler = build(stage)
        scaler.load_state_dict({**scaler.state_dict(), "scale": 1024.0})  # as after six backoffs
        step(engine, scaler)
        engine.save_checkpoint(directory, client_state={"my_scaler": scaler.state_dict()})
        expected = step(engine, scaler)

        engine, scaler = build(stage)
        engine.load_checkpoint(directory)
        observed = step(engine, scaler)
        print(f"stage {stage}: resumed (scale, growth counter, next weight) {observed}, expected {expected}")
        if observed[:2] != (65536.0, 0):
            sys.exit(f"fault not shown at stage {stage}: the scaler is not back at its defaults")

        engine, scaler = build(stage)
        _, client_state = engine.load_checkpoint(directory)
        scaler.load_state_dict(client_state["my_scaler"])
        repaired = step(engine, scaler)
        print(f"stage {stage}, workaround (scaler in client_state): {repaired}")
        assert repaired == expected, "the workaround failed"
