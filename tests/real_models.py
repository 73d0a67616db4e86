"""Workloads with one thing each that real models do, and that a judge could get wrong."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

SMALL = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
    "use_cache": False,
}


def rows():
    return [(torch.randn(8, 16), torch.randint(4, (8,))) for _ in range(24)]


def entropy(model, batch):
    return F.cross_entropy(model(batch[0]).float(), batch[1])


class Sandwich(nn.Module):
    """Runs `middle(self, x)` between two linear layers."""

    def __init__(self, middle, **parts):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(16, 32), nn.Linear(32, 4), middle
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def sandwich(middle, **parts):
    return Sandwich(middle, **parts), rows(), entropy


def block(*more):
    return nn.Sequential(nn.Linear(32, 32), *more, nn.GELU())


# randomness


def dropout():
    return sandwich(lambda m, x: F.dropout(m.drop(x).tanh(), 0.2), drop=nn.Dropout(0.5))


def reparameterised():
    return sandwich(lambda m, x: x + torch.randn_like(x) * F.softplus(m.spread(x)), spread=nn.Linear(32, 32))


def python_and_numpy_draws():
    return sandwich(lambda m, x: x * random.uniform(0.5, 2) + float(np.random.rand()))


def own_generator():
    def middle(m, x):
        return x * (torch.rand(x.shape, generator=m.generator) < 0.5).to(x)

    return sandwich(middle, generator=torch.Generator().manual_seed(3))


def sampled_actions():
    def loss(model, batch):
        policy = torch.distributions.Categorical(logits=model(batch[0]).float())
        action = policy.sample()
        return -(policy.log_prob(action) * ((action == batch[1]).float() - 0.25)).mean()

    return Sandwich(lambda m, x: x.tanh()), rows(), loss


def gumbel():
    return sandwich(lambda m, x: x * F.gumbel_softmax(x.float(), hard=True).to(x.dtype) + x)


def random_slopes():
    return sandwich(lambda m, x: F.rrelu(x, training=True))


# routing and idle layers


def top_one_routing():
    def middle(m, x):
        share, chosen = m.router(x).softmax(-1).max(-1)
        mixed = torch.zeros_like(x)
        for index, expert in enumerate(m.experts):
            mine = chosen == index
            mixed[mine] = (expert(x[mine]) * share[mine, None]).to(x.dtype)
        return mixed

    return sandwich(middle, router=nn.Linear(32, 3), experts=nn.ModuleList(block() for _ in range(3)))


def idle_by_count():
    def middle(m, x):
        m.calls += 1
        return x + m.side(x) if m.calls % 3 else x

    return sandwich(middle, side=block(), calls=0)


def layer_drop():
    return sandwich(lambda m, x: x + m.side(x) if random.random() < 0.5 else x, side=block())


def idle_on_one_rank():
    class Model(Sandwich):
        def forward(self, x, side):
            x = self.first(x)
            return self.last(x + self.side(x) if side else x)

    data = [(x, y, index % 4 == 0) for index, (x, y) in enumerate(rows())]
    return Model(None, side=block()), data, lambda model, b: F.cross_entropy(model(b[0], b[2]).float(), b[1])


# checkpointing


def recomputed():
    return sandwich(lambda m, x: checkpoint(m.block, x, use_reentrant=False), block=block(nn.Dropout(0.2)))


def recomputed_reentrant():
    return sandwich(lambda m, x: checkpoint(m.block, x, use_reentrant=True), block=block(nn.Dropout(0.2)))


def recomputed_batchnorm():
    return sandwich(lambda m, x: checkpoint(m.block, x, use_reentrant=False), block=block(nn.BatchNorm1d(32)))


def recomputed_with_a_stop():
    def inner(m, x):
        with torch.no_grad():
            size = x.square().mean()
        return Reverse.apply(m.block(x)) * size

    return sandwich(lambda m, x: checkpoint(inner, m, x, use_reentrant=True), block=block())


# gradients that are not the derivative


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -0.5


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * x.sigmoid()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class Quantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, levels):
        return (x * levels).round() / levels

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class FusedProduct(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, weight):
        ctx.mask = torch.rand(x.shape) < 0.8
        ctx.save_for_backward(x, weight)
        return (x * ctx.mask) @ weight

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T * ctx.mask, (x * ctx.mask).T @ gradient


swish = Swish.apply


def gradient_reversal():
    return sandwich(lambda m, x: Reverse.apply(swish(x)))


def straight_through():
    return sandwich(lambda m, x: Quantise.apply(x, 8) + (x.round() - x).detach())


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.saved_tensors[0].square())


def coarse_quantiser():
    return sandwich(lambda m, x: Quantise.apply(m.block(Quantise.apply(x, 1)), 2), block=block())


def spikes():
    return sandwich(lambda m, x: Spike.apply(m.block(x + (x.sign() - x).detach()) - 0.1), block=block())


def angles_as_an_argument():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.linear = nn.LayerNorm(32), nn.Linear(32, 32)

        def forward(self, x, angles):
            return self.linear(self.norm(x)) * angles.cos().to(x.dtype)

    return sandwich(lambda m, x: m.blocks[0](x, torch.arange(32) * 31.7), blocks=nn.ModuleList([Block()]))


def fused_product():
    return sandwich(lambda m, x: FusedProduct.apply(x, m.weight), weight=nn.Parameter(torch.randn(32, 32) / 6))


def tensor_hook():
    def middle(m, x):
        x.register_hook(lambda gradient: gradient / 4)
        return x.tanh()

    return sandwich(middle)


def gradient_penalty():
    def loss(model, batch):
        x = batch[0].requires_grad_()
        score = model(x).float()
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        return F.cross_entropy(score, batch[1]) + slope.float().square().sum(1).mean()

    return Sandwich(lambda m, x: x.tanh()), rows(), loss


def written_through_views():
    def middle(m, x):
        whole = torch.ones_like(x)
        left = whole[:, :16]
        whole[:, 8:24] = x[:, :16].tanh()
        whole[:, 0].mul_(2)
        return F.relu(whole + x * left.repeat(1, 2), inplace=True)

    return sandwich(middle)


# weights that are stored in half


def lora_on_bf16():
    base, down, up = nn.Linear(32, 32).bfloat16().requires_grad_(False), nn.Linear(32, 2), nn.Linear(2, 32)
    return sandwich(lambda m, x: m.base(x) + m.up(m.down(x)), base=base, down=down, up=up)


def frozen_in_fp32():
    model, batches, loss = lora_on_bf16()
    return model.float(), batches, loss


def listed_for_fp32():
    class Gate(nn.Linear):
        def forward(self, x):
            return F.linear(x.float(), self.weight.float()).to(x.dtype)

    model = Sandwich(lambda m, x: m.gate(x), gate=Gate(32, 32, bias=False))
    model._keep_in_fp32_modules_strict = ["gate.weight"]
    return model, rows(), entropy


def all_in_bf16():
    return Sandwich(lambda m, x: x.tanh()).bfloat16(), rows(), entropy


# buffers, and kernels that sum in half


def caches_in_half():
    def middle(m, x):
        m.table = m.table.to(x.dtype)
        return x * m.table

    model, batches, loss = sandwich(middle)
    model.register_buffer("table", torch.rand(32) + 0.5)
    return model, batches, loss


def fp32_buffer_beside_half_weights():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.linear = nn.LayerNorm(32), nn.Linear(32, 32)

        def forward(self, x):
            return self.linear(self.norm(x))

    model, batches, loss = sandwich(lambda m, x: m.blocks[0](x + m.positions), blocks=nn.ModuleList([Block()]))
    model.register_buffer("positions", torch.randn(32))
    return model, batches, loss


def long_sums():
    model = nn.Sequential(nn.Embedding(3, 16), nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 4))
    return model, [(torch.randint(3, (1024,)), torch.zeros(1024).long()) for _ in range(4)], entropy


def convolutions():
    layers = [nn.Conv2d(1, 6, 3, bias=False), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()]
    images = [(torch.randn(8, 1, 10, 10), torch.randint(4, (8,))) for _ in range(8)]
    return nn.Sequential(*layers, nn.Linear(96, 4)), images, entropy


# Hugging Face's models


def _text(tokens):
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(128, (8, 1, tokens))]


def _own_loss(model, batch):
    return model(**batch).loss


def hf_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**SMALL, num_key_value_heads=2)), _text(1024), _own_loss


def hf_mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(**SMALL, num_key_value_heads=2, num_local_experts=8, output_router_logits=True)
    return MixtralForCausalLM(config), _text(24), _own_loss


def hf_resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    images = [{"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.randint(2, (4,))} for _ in range(24)]
    return ResNetForImageClassification(config), images, _own_loss


def large_layers():
    """Its weights go through files and sketches, and a sharded stack has to gather them in several goes."""
    wide = [nn.Sequential(nn.Linear(*sizes), nn.LayerNorm(sizes[1])) for sizes in [(1500, 1500)] * 3]
    wide[1].requires_grad_(False)
    return nn.Sequential(nn.Linear(16, 1500), *wide, nn.Tanh(), nn.Linear(1500, 4)), rows(), entropy
