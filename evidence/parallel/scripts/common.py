"""What the scripts share: their options, their data, and collectives with a backward pass, in Megatron's style."""

import argparse
import os
import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

SEED = int(os.environ.get("SEED", 0))
VOCABULARY, WIDTH, HEADS, LENGTH, ROWS, STEPS = 64, 32, 4, 8, 4, 40
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def start(**defaults):
    """Read the options, of which those that default to False are flags, and join the other ranks."""
    parser = argparse.ArgumentParser()
    for name, default in ({"fault": "", "dtype": "bf16", "replicas": 1} | defaults).items():
        settings = {"action": "store_true"} if default is False else {"type": type(default), "default": default}
        parser.add_argument(f"--{name.replace('_', '-')}", **settings)
    warnings.simplefilter("ignore", FutureWarning)  # the new names of the collectives are not in all tested releases
    dist.init_process_group("gloo")
    torch.manual_seed(SEED)
    return parser.parse_args()


def mesh_of(**sizes):
    """Return a mesh with these axes, of which the one of size -1 takes the ranks that are left."""
    rest = dist.get_world_size() // -torch.Size(sizes.values()).numel()
    return init_device_mesh(
        "cpu", tuple(rest if size < 0 else size for size in sizes.values()), mesh_dim_names=tuple(sizes)
    )


def batches(replica=0, replicas=1, rows=ROWS):
    """Yield tokens and their targets. Each replica gets its own rows of one global batch."""
    generator = torch.Generator().manual_seed(SEED + 1000)
    for _ in range(STEPS):
        tokens = torch.randint(VOCABULARY, (rows * replicas, LENGTH + 1), generator=generator).chunk(replicas)[replica]
        yield tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def autocast(options):
    return torch.autocast("cpu", DTYPES[options.dtype], enabled=options.dtype != "fp32")


def reduce_gradients(weights, group, divisor=1):
    for weight in weights:
        dist.all_reduce(weight.grad, group=group)
        weight.grad /= divisor


def summed(x, group):
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=group)
    return x


def gathered(x, group, dim):
    parts = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(group.size())]
    dist.all_gather(parts, x.contiguous(), group=group)
    return torch.cat(parts, dim)


def own_part(x, group, dim):
    return x.chunk(group.size(), dim)[group.rank()].contiguous()


def scattered(x, group, dim):
    rows = x.transpose(0, dim).contiguous()
    result = rows.new_empty(len(rows) // group.size(), *rows.shape[1:])
    dist.reduce_scatter_tensor(result, rows, group=group)
    return result.transpose(0, dim)


def unchanged(x, *_):
    return x.view_as(x)


def exchange(name, forward, backward):
    """Return the `apply` of a custom function that makes one collective in each direction."""

    class Exchange(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *settings):
            ctx.settings = settings
            return forward(x, *settings)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.settings), *[None] * len(ctx.settings)

    Exchange.__name__ = name
    return Exchange.apply
