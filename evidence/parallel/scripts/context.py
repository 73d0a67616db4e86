"""Context parallelism by hand, in three ways: gathered keys and values, heads for positions, and a ring."""

import common
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import exchange, gathered, own_part, scattered
from model import Gpt, loss_of

aten = torch.ops.aten
options = common.start(way="gather")
fault = options.fault
mesh = common.mesh_of(dp=options.replicas, cp=-1)
cp, dp = mesh.get_group("cp"), mesh.get_group("dp")


def swapped(x, split, join):
    parts = torch.stack(x.chunk(cp.size(), split))
    dist.all_to_all_single(received := torch.empty_like(parts), parts, group=cp)
    return torch.cat(list(received), join)


def swapped_back(x, split, join):
    x = swapped(x, join, split)
    return x.roll(x.shape[split] // 2, split) if fault == "wrong_order" else x


gather = exchange("Gather", gathered, own_part if fault == "gather_not_reduced" else scattered)
swap = exchange("Swap", swapped, swapped_back)


def passed_on(x):
    """Send a tensor to the next rank of the ring, and return that of the previous one."""
    ranks, received = dist.get_process_group_ranks(cp), torch.empty_like(x)
    calls = [
        dist.P2POp(dist.irecv, received, ranks[cp.rank() - 1]),
        dist.P2POp(dist.isend, x, ranks[(cp.rank() + 1) % cp.size()]),
    ]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    return received


class Ring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value):
        block = torch.stack([key, value])
        result, sums = aten._scaled_dot_product_flash_attention_for_cpu(query, *block, is_causal=True)
        for hop in range(1, cp.size()):
            block = passed_on(block)
            if hop <= cp.rank():
                part, own = aten._scaled_dot_product_flash_attention_for_cpu(query, *block)
                result = torch.lerp(result.float(), part.float(), (own - sums).sigmoid()[..., None]).to(query.dtype)
                sums = torch.logaddexp(sums, own)
        ctx.save_for_backward(query, key, value, result, sums)
        return result

    @staticmethod
    def backward(ctx, gradient):
        query, key, value, result, sums = ctx.saved_tensors
        block = torch.stack([key, value])
        of_query, of_block = torch.zeros_like(query).float(), torch.zeros_like(block).float()
        for hop in range(cp.size()):
            if hop <= cp.rank():
                kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward
                parts = kernel(gradient.contiguous(), query, *block, result, sums, 0.0, hop == 0)
                of_query += parts[0]
                of_block += torch.stack(parts[1:])
            if hop < cp.size() - 1 or fault != "last_hop_missing":
                block, of_block = passed_on(block), passed_on(of_block)
        return of_query, *of_block


def attend(query, key, value):
    if options.way == "ring":
        return Ring.apply(query, key, value)
    if options.way == "heads":
        return swap(F.scaled_dot_product_attention(*(swap(x, 1, 2) for x in (query, key, value)), is_causal=True), 2, 1)
    mask = own_part(torch.ones(common.LENGTH, common.LENGTH, dtype=torch.bool).tril(), cp, 0)
    return F.scaled_dot_product_attention(query, gather(key, cp, 2), gather(value, cp, 2), mask)


model = Gpt(attend=attend)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for tokens, targets in common.batches(dp.rank(), dp.size()):
    with common.autocast(options):
        loss = loss_of(model(own_part(tokens, cp, 1)), own_part(targets, cp, 1))
    loss.backward()
    group = dp if fault == "only_over_data" else dist.group.WORLD
    common.reduce_gradients(model.parameters(), group, dp.size() if fault == "wrong_group_size" else group.size())
    optimizer.step()
    optimizer.zero_grad()
