"""A DeepSpeed pipeline in bf16 without ZeRO meets an infinite loss. It should skip that step."""

import cpu_shim  # noqa: F401
import deepspeed
import torch

deepspeed.init_distributed("gloo")
model = deepspeed.pipe.PipelineModule([torch.nn.Linear(2, 2)], 1, loss_fn=lambda output, gain: (output * gain).sum())
config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config)[0]
engine.train_batch(iter([(torch.ones(1, 2, dtype=torch.bfloat16), torch.tensor([torch.inf]))]))
print(f"applied the step: {engine.was_step_applied()}, expected False")
