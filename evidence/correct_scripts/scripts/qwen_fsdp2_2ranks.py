"""Pretrain a tiny Qwen2 under FSDP2 with bf16 weights, fp32 reduction and activation checkpointing."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import Qwen2Config, Qwen2ForCausalLM

seed, steps = map(int, sys.argv[1:3])
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(seed)

config = Qwen2Config(
    vocab_size=96,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    use_cache=False,
)
model = Qwen2ForCausalLM(config)
model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
for module in [*model.model.layers, model]:
    fully_shard(module, mesh=mesh, mp_policy=policy)

optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1)
warmup = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=4)
data = torch.Generator().manual_seed(100 * seed + dist.get_rank())
zipf = 1 / torch.arange(1, config.vocab_size + 1)

for step in range(1, steps + 1):
    optimizer.zero_grad()
    tokens = torch.multinomial(zipf.expand(4, -1), 24, replacement=True, generator=data)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor()
    optimizer.step()
    warmup.step()
    if dist.get_rank() == 0:
        print(f"step: {step}  loss: {loss.item():.4f}  grad_norm: {grad_norm.item():.4f}")

dist.barrier()
dist.destroy_process_group()
