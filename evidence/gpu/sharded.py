"""Trains the small GPT under FSDP2 and NCCL. With --halve, one weight gets half of its gradient."""

import os
import sys

import models
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


def halve_gradient(layer: torch.nn.Module, inputs: object, result: torch.Tensor) -> None:
    result.grad_fn.register_prehook(lambda gradients: (gradients[0] / 2,))


device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
torch.cuda.set_device(device)
if "RANK" in os.environ:
    dist.init_process_group("nccl")
else:
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
torch.manual_seed(0)
model = models.Gpt().to(device)
torch.manual_seed(dist.get_rank())
if "--halve" in sys.argv:
    model.embedding.register_forward_hook(halve_gradient)
for unit in (model.first, model):
    fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(20):
    model(device).backward()
    optimizer.step()
    optimizer.zero_grad()
