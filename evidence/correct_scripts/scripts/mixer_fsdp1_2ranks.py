"""Train an MLP-Mixer under FSDP1 in fp16 with a sharded gradient scaler."""

import sys

import torch
import torch.distributed as dist
import torch.nn as nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import ModuleWrapPolicy


class MixerBlock(nn.Module):
    def __init__(self, patches, dim):
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.tokens = nn.Sequential(nn.Linear(patches, 24), nn.GELU(), nn.Linear(24, patches))
        self.channels = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 64), nn.GELU(), nn.Linear(64, dim))

    def forward(self, x):
        x = x + self.tokens(self.norm(x).mT).mT
        return x + self.channels(x)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 4, stride=4)
        self.blocks = nn.Sequential(MixerBlock(16, 32), MixerBlock(16, 32), nn.LayerNorm(32))
        self.head = nn.Linear(32, 10)

    def forward(self, images):
        return self.head(self.blocks(self.stem(images).flatten(2).mT).mean(1))


def main(seed, steps):
    dist.init_process_group("gloo")
    torch.manual_seed(seed)
    prototypes = torch.randn(10, 3, 16, 16)
    model = FSDP(
        Mixer(),
        auto_wrap_policy=ModuleWrapPolicy({MixerBlock}),
        mixed_precision=MixedPrecision(param_dtype=torch.float16, reduce_dtype=torch.float16),
        device_id=torch.device("cpu"),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scaler = ShardedGradScaler("cpu")
    torch.manual_seed(1000 * seed + 1 + dist.get_rank())
    for step in range(steps):
        labels = torch.randint(10, (16,))
        logits = model(prototypes[labels] + torch.randn(16, 3, 16, 16))
        loss = nn.functional.cross_entropy(logits.float(), labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        model.clip_grad_norm_(2.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(step, loss.item(), scaler.get_scale())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    seed, steps = map(int, sys.argv[1:3])
    main(seed, steps)
