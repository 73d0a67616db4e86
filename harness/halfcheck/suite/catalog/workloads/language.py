"""Small language models that learn to count. Their sizes are odd, so that shards need padding."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from halfcheck.spec.case import Case
from halfcheck.suite.adapter.task import Workload

Pair = tuple[torch.Tensor, torch.Tensor]
VOCABULARY, WIDTH, HIDDEN, LENGTH = 37, 18, 29, 9
HEAD_WIDTH, QUERY_HEADS = 6, 2  # the query heads share one head of keys and values
EXPERTS, EXPERTS_PER_TOKEN = 3, 2
IGNORED = -100  # as a target


class Transformer(nn.Module):
    def __init__(self, tied: bool) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.tokens.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.feed_forward(self.attend(self.tokens(tokens)))).flatten(0, 1)

    def attend(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.positions(torch.arange(LENGTH, device=x.device))
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    def feed_forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x + self.mlp(x)) / 4


class RmsNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.weight * F.rms_norm(x.float(), (WIDTH,), eps=1e-6).to(x.dtype)


class Attention(nn.Module):
    """Grouped-query attention with rotary positions, whose angles are computed in fp32."""

    frequencies: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.q_proj = nn.Linear(WIDTH, QUERY_HEADS * HEAD_WIDTH, bias=False)
        self.k_proj = nn.Linear(WIDTH, HEAD_WIDTH, bias=False)
        self.v_proj = nn.Linear(WIDTH, HEAD_WIDTH, bias=False)
        self.o_proj = nn.Linear(QUERY_HEADS * HEAD_WIDTH, WIDTH, bias=False)
        # A framework's init context may make half the default dtype, in which the powers would come out wrong.
        exponents = torch.arange(0, HEAD_WIDTH, 2, dtype=torch.float32) / HEAD_WIDTH
        self.register_buffer("frequencies", 1000**-exponents, persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * self.frequencies.float().repeat(2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)

        def heads(projection: nn.Linear) -> torch.Tensor:
            return projection(x).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)

        def rotated(part: torch.Tensor) -> torch.Tensor:
            first, second = part.chunk(2, -1)
            return part * cos + torch.cat([-second, first], -1) * sin

        q, k, v = rotated(heads(self.q_proj)), rotated(heads(self.k_proj)), heads(self.v_proj)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class SwiGlu(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate_up_proj = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.down_proj = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(F.silu(gate) * up)


class Experts(nn.Module):
    """Sends each token to the experts that its router scores highest."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(SwiGlu() for _ in range(EXPERTS))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, 1)
        shares, chosen = self.router(tokens).float().softmax(-1).topk(EXPERTS_PER_TOKEN)
        mixed = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):  # each runs even with no token, as sharded stacks need
            rows, places = torch.where(chosen == index)
            mixed.index_add_(0, rows, (expert(tokens[rows]) * shares[rows, places, None]).to(mixed.dtype))
        return mixed.view_as(x)


class DecoderBlock(nn.Module):
    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.attention_norm, self.attention = RmsNorm(), Attention()
        self.mlp_norm, self.mlp = RmsNorm(), mlp

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Llama(nn.Module):
    """A decoder in the style of Llama. With `Experts` as its MLP, it is a mixture of experts."""

    _no_split_modules = ("DecoderBlock",)

    def __init__(self, mlp: Callable[[], nn.Module], layers: int, recomputes: bool = False) -> None:
        super().__init__()
        self.recomputes = recomputes
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(DecoderBlock(mlp()) for _ in range(layers))
        self.norm = RmsNorm()
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return self.head(self.norm(x)).flatten(0, 1)


class Lora(nn.Module):
    """A frozen layer beside two small matrices, which take their input in their own dtype as PEFT's do."""

    RANK = 3

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.lora_A = nn.Linear(base.in_features, self.RANK, bias=False)
        self.lora_B = nn.Linear(self.RANK, base.out_features, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = self.base(x)
        return result + self.lora_B(self.lora_A(x.to(self.lora_A.weight.dtype))).to(result.dtype)


def _lora(case: Case, pads: bool = False) -> Workload:
    workload = counting(partial(Llama, SwiGlu, layers=2, recomputes=True), 1, 16, pads)(case)
    for weight in workload.model.parameters():
        weight.requires_grad_(False).data = weight.data.to(case.dtype)
    for attention in [each for each in workload.model.modules() if isinstance(each, Attention)]:
        for name in ("q_proj", "v_proj"):
            setattr(attention, name, Lora(getattr(attention, name)))
    return workload


def counting(model: Callable[[], nn.Module], rows: int, length: int, pads: bool = False) -> Callable[[Case], Workload]:
    def batches() -> Iterator[Pair]:
        for kept in cycle(uneven_lengths(length) if pads else [length]):
            tokens = torch.randint(VOCABULARY, (rows, length))
            targets = (tokens + 1) % VOCABULARY
            targets[:, kept:] = IGNORED
            yield tokens, targets.flatten()

    def loss(model: nn.Module, batch: Pair) -> torch.Tensor:
        return F.cross_entropy(model(batch[0]).float(), batch[1])

    return lambda _: Workload(model(), batches(), loss)


def uneven_lengths(most: int) -> list[int]:
    """Return lengths for successive micro-batches. Their number is prime, so that no rank or step repeats another."""
    return [most, 3, most // 2, 2, most - 1, 4, 2]


WORKLOADS: dict[str, Callable[[Case], Workload]] = {
    "transformer": counting(partial(Transformer, tied=False), 4, LENGTH),
    "tied": counting(partial(Transformer, tied=True), 4, LENGTH),
    "llama": counting(partial(Llama, SwiGlu, layers=1), 1, 64),
    "long_llama": counting(partial(Llama, SwiGlu, layers=2), 1, 1024),
    "padded": counting(partial(Llama, SwiGlu, layers=1), 2, 16, pads=True),
    "padded_tied": counting(partial(Transformer, tied=True), 4, LENGTH, pads=True),
    "lora": _lora,
    "padded_lora": partial(_lora, pads=True),
    "experts": counting(partial(Llama, Experts, layers=1), 2, 24),
}
