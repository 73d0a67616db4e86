"""FSDP2 with tensor parallelism on a weight whose rows are split unevenly. Run it on four ranks.

It shows the weight as a checkpoint would get it, and as the layer computes with it. Both should be 0 to 5.
"""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
model = torch.nn.Linear(1, 6, bias=False)
model.weight.data = torch.arange(6.0)[:, None]
parallelize_module(model, mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
fully_shard(model, mesh=mesh["dp"])
gathered = model.weight.full_tensor().flatten().tolist()
computed = model(torch.ones(1)).tolist()
if mesh.get_rank() == 0:
    print(f"gathered {gathered}, computed {computed}, expected 0 to 5")
