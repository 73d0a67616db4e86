"""SequenceParallel makes a frozen norm trainable.

It wraps each weight in a new Parameter without passing on requires_grad. The true update of a frozen weight is 0.
"""

import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module


def run(freeze_again: bool) -> list[float]:
    """Return the frozen norm's bias after one step."""
    model = torch.nn.Sequential(torch.nn.LayerNorm(2).requires_grad_(False), torch.nn.Linear(2, 1))
    torch.nn.init.ones_(model[1].weight)
    parallelize_module(model[0], init_device_mesh("cpu", (1,)), SequenceParallel(use_local_output=True))
    if freeze_again:
        model[0].requires_grad_(False)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=1.0)
    model(torch.tensor([[[1.0, 2.0]]])).sum().backward()
    optimizer.step()
    return model[0].bias.full_tensor().tolist()


with tempfile.TemporaryDirectory() as folder:
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 1), rank=0, world_size=1)
    observed, repaired = run(freeze_again=False), run(freeze_again=True)
    dist.destroy_process_group()
expected = [0.0, 0.0]
print(f"the frozen bias is {observed}, expected {expected}")
if observed != [-1.0, -1.0]:
    sys.exit("fault not shown: the frozen norm is not trained")
print(f"workaround (freeze it after parallelize_module): {repaired}")
assert repaired == expected, "the workaround failed"
