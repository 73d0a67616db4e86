"""Small models whose linear layers have sizes that are multiples of 16, as fp8 kernels need."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from halfcheck.spec.case import Case
from halfcheck.suite.adapter.task import Workload
from halfcheck.suite.catalog.workloads import language, models

WIDTH, HIDDEN, OUTPUTS, HEADS = 32, 64, 16, 2
ROWS, LENGTH = 64, 32
INPUT_SIZES = (2.0**-4, 1.0, 2.0**-20)  # by step: a scale from the step before first saturates, and then underflows


def _mlp(activation: Callable[[], nn.Module], outputs: int = OUTPUTS) -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN), activation(), nn.Linear(HIDDEN, outputs))


class AlignedDecoder(nn.Module):
    """A decoder with one block. The size of its vocabulary is odd, so its last layer stays out of fp8."""

    def __init__(self, recomputes: bool) -> None:
        super().__init__()
        self.recomputes = recomputes
        self.tokens = nn.Embedding(language.VOCABULARY, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = _mlp(nn.GELU, outputs=WIDTH)
        self.head = nn.Linear(WIDTH, language.VOCABULARY, bias=False)

    def block(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(F.rms_norm(x, (WIDTH,))).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(F.rms_norm(x, (WIDTH,)))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens)
        x = checkpoint(self.block, x, use_reentrant=False) if self.recomputes else self.block(x)
        return self.head(x).flatten(0, 1)


def _swinging(case: Case) -> Workload:
    workload = models.regression(partial(_mlp, nn.Tanh), (ROWS, WIDTH, OUTPUTS))(case)
    sizes = (size for size in cycle(INPUT_SIZES) for _ in range(case.ranks * case.scenario.accumulation))
    batches = ((size * x, y) for size, (x, y) in zip(sizes, workload.batches, strict=True))
    return replace(workload, batches=batches)


WORKLOADS = {
    "aligned_swinging": _swinging,
    "aligned_mlp": models.regression(partial(_mlp, nn.Tanh), (ROWS, WIDTH, OUTPUTS)),
    "aligned_relu": models.regression(partial(_mlp, nn.ReLU), (ROWS, WIDTH, OUTPUTS)),
    "aligned_decoder": language.counting(partial(AlignedDecoder, recomputes=False), 2, LENGTH),
    "aligned_recomputed": language.counting(partial(AlignedDecoder, recomputes=True), 2, LENGTH),
}
