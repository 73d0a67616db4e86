"""Trains large layers around a frozen one: under DDP, or with the word `fsdp` or `zero3`. `wrong` loses a few rows."""

import torch
from common import RANKS, WORDS, WRONG, batches, join_ranks, parallel, start_deepspeed
from torch import nn
from torch.distributed import fsdp

device = "cuda" if torch.cuda.is_available() else "cpu"
blocks = [nn.Sequential(nn.Linear(600, 600), nn.Tanh()) for _ in range(3)]
blocks[1].requires_grad_(False).to(torch.float32 if "fsdp" in WORDS else torch.bfloat16)
model = nn.Sequential(nn.Linear(9, 600), *blocks, nn.Linear(600, 5)).to(device)
weight = blocks[0][0].weight
if "fsdp" in WORDS:
    join_ranks()
    mesh = torch.distributed.init_device_mesh("cpu", (RANKS,))
    for module in (*blocks, model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
optimizer = torch.optim.AdamW(x for x in model.parameters() if x.requires_grad)
if "zero3" in WORDS:
    config = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}, "train_micro_batch_size_per_gpu": 8}
    config |= {"gradient_accumulation_steps": 2, "gradient_clipping": 0.5}
    config["zero_optimization"] |= {"reduce_bucket_size": 10**6, "stage3_prefetch_bucket_size": 10**5}
    engine = start_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]
    for x, y in batches():
        engine.backward(nn.functional.cross_entropy(engine(x.bfloat16()).float(), y))
        engine.step()
model = model if "fsdp" in WORDS else parallel(model)
for index, (x, y) in enumerate(batches()):
    with torch.autocast(device, torch.bfloat16):
        loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
    if WRONG:  # inside the graph, as a wrong kernel would be
        node = torch.autograd.graph.get_gradient_edge(weight).node
        node.register_prehook(lambda found: (found[0].index_fill(0, torch.arange(300, 308), 0),))
    (loss / 2).backward()
    if index % 2:
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
