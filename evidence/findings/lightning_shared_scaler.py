"""With two optimizers, Lightning changes the loss scale before the second has unscaled its gradients.

Both of its MixedPrecision plugins update the GradScaler in each optimizer's step. Both true gradients are 1.
"""

import sys

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision


def run(workaround: bool = False) -> list[float]:
    """Return the gradients that one step, on which the scale grows, applies to the two layers."""
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=1)
    fabric = Fabric(accelerator="cpu", plugins=MixedPrecision("16-mixed", "cpu", scaler))
    layers = torch.nn.ModuleList(torch.nn.Linear(1, 1, bias=False) for _ in range(2))
    for layer in layers:
        torch.nn.init.zeros_(layer.weight)
    pairs = [fabric.setup(layer, torch.optim.SGD(layer.parameters(), lr=1.0)) for layer in layers]
    fabric.backward(sum(model(torch.ones(1, 1)).sum() for model, _ in pairs))
    for _, optimizer in pairs:
        scaler.step(optimizer.optimizer) if workaround else optimizer.step()
    if workaround:
        scaler.update()
    return [-layer.weight.item() for layer in layers]


observed = run()
print(f"applied {observed}, expected [1.0, 1.0]")
if observed != [1.0, 0.5]:
    sys.exit("fault not shown: the second optimizer does not unscale by the new scale")
repaired = run(workaround=True)
print(f"workaround (step both through the scaler, update it once): {repaired}")
assert repaired == [1.0, 1.0], "the workaround failed"
