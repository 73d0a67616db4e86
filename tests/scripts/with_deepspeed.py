"""Trains under DeepSpeed in bf16. The words are the stage, and any of `offload`, `kernel`, `fp16` and `autocast`."""

import torch
from common import WORDS, batches, network, start_deepspeed

deepspeed = start_deepspeed()
stage, dtype = int(min(WORDS)), torch.float16 if "fp16" in WORDS else torch.bfloat16
zero = {"stage": stage, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 10}
precision = {"fp16": {"enabled": True, "initial_scale_power": 10}} if "fp16" in WORDS else {"bf16": {"enabled": True}}
if "autocast" in WORDS:
    precision, dtype = {"torch_autocast": {"enabled": True, "dtype": str(dtype)}}, torch.float32
config = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.5,
    "zero_optimization": zero | ({"offload_optimizer": {"device": "cpu"}} if "offload" in WORDS else {}),
    "zero_force_ds_cpu_optimizer": False,
    "zero_allow_untested_optimizer": True,
    **precision,
}
model = network()
groups = [{"params": list(model[:4].parameters())}, {"params": list(model[4].parameters()), "lr": 0.02}]
# At stage 0, a known fault starts Adam's count at 1.
optimizer = torch.optim.AdamW(groups) if stage or "adam" in WORDS else torch.optim.SGD(groups, 0.1, 0.9)
if "kernel" in WORDS:
    from halfcheck_strategies.deepspeed_setup import build

    build("CPUAdamBuilder")  # into the cache that the suite keeps
    optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam(groups)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for x, y in batches():
    engine.backward(torch.nn.functional.cross_entropy(engine(x.to(dtype)).float(), y))
    engine.step()
