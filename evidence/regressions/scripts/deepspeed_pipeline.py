"""A DeepSpeed pipeline of two stages, with four micro-batches to a step. It also shows its own gradients.

Run it on two ranks. Each stage is one weight of 1 and every input is 1, so both true gradients are 1 on the first step.
"""

import cpu_shim  # noqa: F401
import deepspeed
import torch

deepspeed.init_distributed("gloo")
layers = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)]
for layer in layers:
    torch.nn.init.ones_(layer.weight)
model = deepspeed.pipe.PipelineModule(layers, num_stages=2, loss_fn=lambda output, _: output.float().mean())
config = {"train_batch_size": 4, "gradient_accumulation_steps": 4, "gradient_clipping": 0.0}
rate = 2**-6
engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), rate), config=config)[0]
(weight,) = model.parameters()
for step in range(8):
    engine.train_batch(iter([(torch.ones(1, 1), torch.zeros(1))] * 4))
    if step == 0:
        print(f"stage {engine.stage_id} applied a gradient of {(1 - weight.item()) / rate:g}, expected 1")
