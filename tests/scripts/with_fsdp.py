"""Trains under FSDP2, or under FSDP1 with the word `fsdp1`, and then with its own parameters given `original`."""

from contextlib import nullcontext

import torch
from common import RANKS, WORDS, batches, join_ranks, network
from torch.distributed import fsdp
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

join_ranks()
model = network()
if "fsdp1" in WORDS:
    model = fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy([torch.nn.Linear]),
        mixed_precision=fsdp.MixedPrecision(torch.float16, torch.float16),
        device_id=torch.device("cpu"),
        use_orig_params="original" in WORDS,
    )
else:
    mesh = torch.distributed.init_device_mesh("cpu", (RANKS,))
    for module in (model[0], model[4], model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(torch.float16))
optimizer, scaler = torch.optim.AdamW(model.parameters()), ShardedGradScaler("cpu", 1024)
for index, (x, y) in enumerate(batches()):
    with model.no_sync() if "fsdp1" in WORDS and index % 2 == 0 else nullcontext():
        scaler.scale(torch.nn.functional.cross_entropy(model(x).float(), y) / 2).backward()
    if index % 2:
        scaler.unscale_(optimizer)
        model.clip_grad_norm_(0.5) if "fsdp1" in WORDS else torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        with torch.no_grad():
            model(x)
