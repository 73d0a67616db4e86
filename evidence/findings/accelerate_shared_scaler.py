"""With two optimizers, Accelerate changes the loss scale before the second has unscaled its gradients.

Each optimizer's step updates the one GradScaler that they share. The second model's true gradient is 1.
"""

import sys

import torch
from accelerate import Accelerator


def run(first_input: float, growth_interval: int, workaround: bool = False) -> float:
    """Return the gradient that one step applies to the second model."""
    accelerator = Accelerator(cpu=True, mixed_precision="fp16")
    # On CPU, Accelerate turns fp16 off; these two attributes are what it sets on a GPU.
    accelerator.native_amp = True
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=growth_interval)
    models, optimizers = [], []
    for _ in range(2):
        linear = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(linear.weight)
        models.append(accelerator.prepare(linear))
        optimizers.append(accelerator.prepare(torch.optim.SGD(linear.parameters(), lr=1.0)))
    for model, value in zip(models, [first_input, 1.0], strict=True):
        accelerator.backward(model(torch.full((1, 1), value)).sum())
    if workaround:
        for optimizer in optimizers:
            accelerator.scaler.step(optimizer.optimizer)
        accelerator.scaler.update()
    else:
        for optimizer in optimizers:
            optimizer.step()
    return -models[1].weight.item()


# A gradient of 100 overflows fp16 at a scale of 1024.
for event, first_input, interval, wrong in [
    ("the first overflows", 100.0, 2000, 2.0),
    ("the scale grows", 1.0, 1, 0.5),
]:
    observed = run(first_input, interval)
    print(f"{event}: the second applies {observed}, expected 1.0")
    if observed != wrong:
        sys.exit("fault not shown: the second optimizer does not unscale by the new scale")
    repaired = run(first_input, interval, workaround=True)
    print(f"workaround (step both through the scaler, update it once): {repaired}")
    assert repaired == 1.0, "the workaround failed"
