"""A GPT under tensor and sequence parallelism that are written by hand, with a sharded embedding and loss."""

import common
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import HEADS, VOCABULARY, WIDTH, exchange, gathered, own_part, scattered, summed, unchanged
from torch import nn

options = common.start(sequence=False, one_seed=False, clip="", checkpoint=False, dropout=0.0)
fault = options.fault
mesh = common.mesh_of(dp=options.replicas, tp=-1)
tp, dp = mesh.get_group("tp"), mesh.get_group("dp")


def sum_is_lost(x, group):
    summed(x, group)
    return x


copy = exchange("Copy", unchanged, {"input_not_reduced": unchanged, "sum_is_lost": sum_is_lost}.get(fault, summed))
reduce = exchange("Reduce", summed, summed if fault == "reduced_again" else unchanged)
gather = exchange("Gather", gathered, own_part if fault == "gather_not_reduced" else scattered)
scatter = exchange("Scatter", scattered, lambda x, *args: gathered(x, *args).roll(4 * (fault == "wrong_order"), 1))


def enter(x):
    return gather(x, tp, 1) if options.sequence else copy(x, tp)


def leave(x):
    return scatter(x, tp, 1) if options.sequence else reduce(x, tp)


def shard(rows, columns, dim):
    """With one seed, each rank draws the same values for its shard."""
    whole = torch.randn(rows, columns) * columns**-0.5
    weight = nn.Parameter(whole.chunk(tp.size(), dim)[0 if options.one_seed else tp.rank()].clone())
    weight.is_shard = True
    return weight


class ShardedLoss(torch.autograd.Function):
    """The cross-entropy of logits that are split by their vocabulary. Like Megatron's, it computes in place."""

    @staticmethod
    def forward(ctx, logits, targets):
        largest = logits.max(-1).values
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=tp)
        logits -= largest[:, None]
        own = targets - tp.rank() * logits.shape[-1]
        is_own = (own >= 0) & (own < logits.shape[-1])
        own = own * is_own
        chosen = logits[torch.arange(len(own)), own].clone()
        chosen[~is_own] = 0
        dist.all_reduce(chosen, group=tp)
        torch.exp(logits, out=logits)
        total = logits.sum(-1)
        share = total.clone()
        dist.all_reduce(total, group=tp)
        logits /= (share if fault == "own_softmax" else total)[:, None]
        ctx.save_for_backward(logits, own, is_own)
        return total.log() - chosen

    @staticmethod
    def backward(ctx, gradient):
        softmax, own, is_own = ctx.saved_tensors
        return (softmax - F.one_hot(own, softmax.shape[-1]) * is_own[:, None]) * gradient[:, None], None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2, self.head_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH // HEADS)
        self.qkv, self.out = shard(3 * WIDTH, WIDTH, 0), shard(WIDTH, WIDTH, 1)
        self.up, self.down = shard(4 * WIDTH, WIDTH, 0), shard(WIDTH, 4 * WIDTH, 1)
        self.up_bias, self.down_bias = nn.Parameter(torch.zeros(len(self.up))), nn.Parameter(torch.zeros(WIDTH))
        self.up_bias.is_shard = True

    def forward(self, x):
        heads = F.linear(enter(self.norm1(x)), self.qkv).unflatten(-1, (-1, 3, WIDTH // HEADS))
        query, key, value = heads.permute(3, 0, 2, 1, 4)
        mixed = F.scaled_dot_product_attention(self.head_norm(query.float()), key, value, is_causal=True)
        x = x + leave(F.linear(mixed.transpose(1, 2).flatten(2), self.out))
        hidden = F.gelu(F.linear(enter(self.norm2(x)), self.up, self.up_bias))
        return x + F.dropout(leave(F.linear(hidden, self.down)) + self.down_bias, options.dropout)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = shard(VOCABULARY, WIDTH, 0)
        self.blocks, self.norm = nn.ModuleList([Block(), Block()]), nn.LayerNorm(WIDTH)

    def forward(self, tokens, targets):
        own = tokens - tp.rank() * len(self.embedding)
        is_own = (own >= 0) & (own < len(self.embedding))
        x = leave(F.embedding(own * is_own, self.embedding) * is_own[..., None])
        for block in self.blocks:
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False) if options.checkpoint else block(x)
        logits = F.linear(enter(self.norm(x)), self.embedding)
        return ShardedLoss.apply(logits.flatten(0, 1).float().clone(), targets.flatten()).mean()


def clip(weights):
    counted = [x for x in weights if hasattr(x, "is_shard") or tp.rank() == 0 or fault == "copies_counted"]
    square = sum(x.grad.square().sum() for x in counted)
    norm = (square if fault == "own_norm" else summed(square, tp)).sqrt()
    if options.clip == "torch":
        nn.utils.clip_grads_with_norm_(weights, 0.1, norm)
    else:
        for weight in weights:
            weight.grad *= (0.1 / (norm + 1e-6)).clamp(max=1)


model = Gpt()
if fault == "copies_differ":
    model.blocks[1].norm2.weight.data += 0.3 * tp.rank()
if fault == "own_dropout":
    torch.manual_seed(tp.rank())
weights = list(model.parameters())
head_norms = [block.head_norm.weight for block in model.blocks]
# These copies each see only a part of the activations: some heads or, under sequence parallelism, some positions.
partial = [x for x in weights if not hasattr(x, "is_shard")] if options.sequence else head_norms
if fault == "norm_not_summed":
    partial = [x for x in partial if x is not model.norm.weight]
optimizer = torch.optim.AdamW(weights, 1e-2)
scaler = torch.amp.GradScaler("cpu", 1024, enabled=options.dtype == "fp16")
for tokens, targets in common.batches(dp.rank(), dp.size()):
    with common.autocast(options):
        loss = model(tokens, targets)
    scaler.scale(loss).backward()
    if fault != "head_norm_not_summed":
        common.reduce_gradients(partial, tp, tp.size() if fault == "norm_averaged" else 1)
    if dp.size() > 1:
        common.reduce_gradients(weights, dp, dist.get_world_size() if fault == "wrong_group_size" else dp.size())
    if scaler.is_enabled() and fault != "own_overflow":
        weights[0].grad += summed(sum(x.grad.sum() for x in weights) * 0, tp)  # a NaN on any rank reaches all
    scaler.unscale_(optimizer)
    if options.clip:
        clip(weights)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
