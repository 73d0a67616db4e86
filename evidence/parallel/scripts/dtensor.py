"""A GPT under torch's tensor parallelism, alone or with FSDP2. On one rank, it is the plain model."""

from contextlib import nullcontext

import common
import torch
from model import Gpt, loss_of
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as styles

options = common.start(sequence=False, sharded_loss=False, hybrid=False, clip=False, rows=common.ROWS)
mesh = common.mesh_of(dp=options.replicas, tp=-1)
model = Gpt()
between = Shard(1) if options.sequence else Replicate()
block = {
    "attention": styles.PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate()),
    **{f"attention.{name}": styles.ColwiseParallel() for name in ("query", "key", "value")},
    "attention.out": styles.RowwiseParallel(output_layouts=between),
    "mlp.0": styles.ColwiseParallel(input_layouts=between),
    "mlp.2": styles.RowwiseParallel(output_layouts=between),
}
logits = {"use_local_output": False} if options.sharded_loss else {"output_layouts": Replicate()}
plan = {
    "embedding": styles.RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
    "head": styles.ColwiseParallel(input_layouts=between, **logits),
    **{f"blocks.*.{name}": style for name, style in block.items()},
}
if options.sequence:
    norms = ["blocks.*.norm1", "blocks.*.norm2", *["norm"] * (options.fault != "norm_left_out")]
    plan |= {name: styles.SequenceParallel(use_local_output=True) for name in norms}
if mesh["tp"].size() > 1 and not options.hybrid:
    styles.parallelize_module(model, mesh["tp"], plan)
if options.replicas > 1:
    policy = MixedPrecisionPolicy(common.DTYPES[options.dtype], torch.float32)
    if options.fault == "head_on_one_axis":
        fully_shard(model.head, mesh=mesh["tp"], mp_policy=policy)
    for module in (*model.blocks.values(), model):
        fully_shard(module, mesh=mesh if options.hybrid else mesh["dp"], mp_policy=policy)

weights = list(model.parameters())
if options.fault != "replicated_first":  # torch shares an overflow only if the first gradient is sharded
    weights.reverse()
optimizer = torch.optim.AdamW(weights, 1e-2, foreach=False)
scaler = torch.amp.GradScaler("cpu", 1024, enabled=options.dtype == "fp16")
place = (mesh.get_rank(), mesh.size()) if options.hybrid else (mesh.get_local_rank("dp"), options.replicas)
for tokens, targets in common.batches(*place, options.rows):
    with styles.loss_parallel() if options.sharded_loss else nullcontext():
        with common.autocast(options):
            logits = model(tokens)
        scaler.scale(loss_of(logits, targets)).backward()
    if options.clip:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
