"""Muon under ZeRO-2 takes four steps with something else beside it. It prints how far each step moves the weight.

Give it `plain`, `fp16`, `overflow` (on step 2), `resume` (after step 2) or `fp32_accumulation`. But for the step that
overflows, all five should print the same.
"""

import sys
import tempfile

import cpu_shim  # noqa: F401
import deepspeed
import torch

beside = sys.argv[1]
deepspeed.get_accelerator().is_fp16_supported = lambda: True
deepspeed.init_distributed("gloo")
config = {
    "train_batch_size": 1,
    "gradient_clipping": 0.0,
    "optimizer": {"type": "Muon", "params": {"lr": 0.125}},
    "fp16": {"enabled": beside == "fp16", "loss_scale": 1024},
    "bf16": {"enabled": beside != "fp16", "check_grad_overflow": True},
    "data_types": {"grad_accum_dtype": "fp32" if beside == "fp32_accumulation" else None},
    "zero_optimization": {"stage": 2, "reduce_scatter": False, "reduce_bucket_size": 1000},
}


def new_engine():
    model = torch.nn.Linear(4, 4, bias=False)
    torch.nn.init.zeros_(model.weight)
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


engine = new_engine()
for step in (1, 2, 3, 4):
    weight = engine.module.weight
    before = deepspeed.utils.safe_get_full_fp32_param(weight).clone()
    gain = float("inf") if (beside, step) == ("overflow", 2) else 1.0
    engine.backward(engine(torch.eye(4, dtype=weight.dtype)).float().trace() * gain)
    engine.step()
    print(f"step {step} moves the weight by {(deepspeed.utils.safe_get_full_fp32_param(weight) - before).norm():.2g}")
    if (beside, step) == ("resume", 2):
        with tempfile.TemporaryDirectory() as folder:
            engine.save_checkpoint(folder)
            engine = new_engine()
            engine.load_checkpoint(folder)
