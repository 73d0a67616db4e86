"""A model that returns its loss and its logits, with four micro-batches to a step. It also shows its own gradient.

The model is one weight of 1 and every input is 1, so the true gradient is 1.
"""

import cpu_shim  # noqa: F401
import deepspeed
import torch


class Model(torch.nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        return logits.float().mean(), logits


deepspeed.init_distributed("gloo")
model, rate = Model(1, 1, bias=False), 2**-6
torch.nn.init.ones_(model.weight)
config = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 4, "gradient_clipping": 0.0}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), rate), config=config)[0]
for index in range(32):
    engine.backward(engine(torch.ones(1, 1))[0])
    engine.step()
    if index == 3:
        print(f"applied a gradient of {(1 - model.weight.item()) / rate:g}, expected 1")
