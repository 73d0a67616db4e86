"""A GPT under torch's pipelining, alone, with FSDP2 or with tensor parallelism."""

import copy

import common
import torch
from model import Gpt, loss_of
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

options = common.start(schedule="GPipe", tensor=1, clip=False)
mesh = common.mesh_of(pp=-1, dp=options.replicas, tp=options.tensor)
pp = mesh.get_group("pp")
is_interleaved = options.schedule.startswith("Interleaved")
count = pp.size() * (2 if is_interleaved else 1)
whole = Gpt(blocks=count)
parts = {index: copy.deepcopy(whole).cut_to(index, count) for index in range(pp.rank(), count, pp.size())}
del whole
for part in parts.values():
    if options.tensor > 1:
        parallelize_module(part, mesh["tp"], {"blocks.*.mlp.0": ColwiseParallel(), "blocks.*.mlp.2": RowwiseParallel()})
    if options.replicas > 1:
        fully_shard(part, mesh=mesh["dp"])
stages = [pipelining.PipelineStage(part, index, count, torch.device("cpu"), group=pp) for index, part in parts.items()]
schedule = getattr(pipelining, f"Schedule{options.schedule}")(
    stages if is_interleaved else stages[0], 4, loss_fn=loss_of
)

optimizers = [torch.optim.AdamW(part.parameters(), 1e-2, foreach=False) for part in parts.values()]
for tokens, targets in common.batches(mesh.get_local_rank("dp"), options.replicas):
    with common.autocast(options):
        schedule.step(*[tokens] * (0 in parts), target=targets if count - 1 in parts else None)
    if options.clip:
        weights = [weight for part in parts.values() for weight in part.parameters()]
        square = torch.nn.utils.get_total_norm([weight.grad for weight in weights]) ** 2
        norm = (square if options.fault == "own_norm" else common.summed(square, pp)).sqrt()
        torch.nn.utils.clip_grads_with_norm_(weights, 0.1, norm)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
