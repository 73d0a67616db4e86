"""A small GPT in plain layers, for the scripts in which torch does the splitting."""

import torch.nn.functional as F
from common import HEADS, VOCABULARY, WIDTH
from torch import nn


def attend(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        heads = (
            layer(x).unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        return self.out(self.attend(*heads).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, attend=attend):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(WIDTH), Attention(attend), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Gpt(nn.Module):
    """A pipeline's stage is this model with the other stages' layers taken out."""

    def __init__(self, blocks=2, attend=attend):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleDict({str(index): Block(attend) for index in range(blocks)})
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, x):
        x = self.embedding(x) if self.embedding else x
        for block in self.blocks.values():
            x = block(x)
        return self.head(self.norm(x)) if self.head else x

    def cut_to(self, stage, stages):
        self.blocks = nn.ModuleDict(list(self.blocks.items())[stage::stages])
        if stage > 0:
            self.embedding = None
        if stage < stages - 1:
            self.norm = self.head = None
        return self


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
