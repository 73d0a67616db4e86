"""Small regression models. Their sizes are odd, so that shards need padding."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from halfcheck.spec.case import Case
from halfcheck.suite.adapter.task import SplitWorkload, Workload

Pair = tuple[torch.Tensor, torch.Tensor]
INPUTS, HIDDEN, OUTPUTS, ROWS = 13, 29, 5, 16


def _mlp(activation: Callable[[], nn.Module], hidden: int = HIDDEN) -> nn.Sequential:
    return nn.Sequential(nn.Linear(INPUTS, hidden), activation(), nn.Linear(hidden, OUTPUTS))


class Reused(nn.Module):
    """A model in which one layer runs twice, optionally under activation checkpointing."""

    def __init__(self, reentrant: bool | None = None, passes: int = 2) -> None:
        super().__init__()
        self.first = nn.Linear(INPUTS, HIDDEN)
        self.block = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.Tanh())
        self.last = nn.Linear(HIDDEN, OUTPUTS)
        self.reentrant, self.passes = reentrant, passes

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        for _ in range(self.passes):
            x = self.block(x) if self.reentrant is None else checkpoint(self.block, x, use_reentrant=self.reentrant)
        return self.last(x)


class Idle(nn.Module):
    """A model with parameters that get no gradient: frozen ones, or ones that are never used."""

    def __init__(self, frozen: bool) -> None:
        super().__init__()
        self.first = nn.Linear(INPUTS, HIDDEN)
        self.idle = nn.Linear(HIDDEN, HIDDEN).requires_grad_(not frozen)
        self.last = nn.Linear(HIDDEN, OUTPUTS)
        self.frozen = frozen

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x).tanh()
        return self.last(self.idle(x) if self.frozen else x)


class Buffered(nn.Module):
    order: torch.Tensor
    calls: torch.Tensor
    gains: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.net = _mlp(nn.Tanh)
        self.register_buffer("order", torch.randperm(INPUTS))
        self.register_buffer("calls", torch.tensor(2**24 + 1))  # no float type of 32 bits or fewer holds it
        self.register_buffer("gains", torch.rand(INPUTS) + 0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.calls += 1
        return self.net(x[:, self.order] * self.gains.to(x.dtype))


class Waves(nn.Module):
    """A model that multiplies its input by waves with large angles, which need every bit of their frequencies."""

    frequencies: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.net = _mlp(nn.Tanh)
        self.register_buffer("frequencies", 10000 ** -(torch.arange(INPUTS) / INPUTS))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        angles = 256 * torch.arange(len(x), device=x.device)[:, None] * self.frequencies.float()
        return self.net(x * angles.cos().to(x.dtype))


def _slivers() -> nn.Module:
    """Return a model with tensors of 1, 2, 3 and 7 elements, of which some ranks get no part or a padded one."""
    sizes = (INPUTS, 7, 1, 2, 3, OUTPUTS)
    return nn.Sequential(*(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)))


def _matrices() -> nn.Module:
    """Return a model of one wide, one square and one tall matrix, and no vector."""
    return nn.Sequential(*(nn.Linear(inputs, outputs, bias=False) for inputs, outputs in pairwise((INPUTS, 5, 5, 7))))


def _convolution() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, INPUTS)),
        nn.Conv1d(1, 7, 3, bias=False),
        nn.BatchNorm1d(7),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(7 * (INPUTS - 2), OUTPUTS),
    )


def regression(
    model: Callable[[], nn.Module], shape: tuple[int, int, int] = (ROWS, INPUTS, OUTPUTS)
) -> Callable[[Case], Workload]:
    rows, inputs, outputs = shape

    def batches() -> Iterator[Pair]:
        teacher = torch.randn(inputs, outputs) / inputs**0.5
        while True:
            x = torch.randn(rows, inputs)
            yield x, (x @ teacher).tanh() + 0.5

    def loss(model: nn.Module, batch: Pair) -> torch.Tensor:
        return F.mse_loss(model(batch[0]).float(), batch[1].float())

    return lambda _: Workload(model(), batches(), loss)


def with_side_loss(workload: Workload) -> SplitWorkload:
    """Add a loss term that calls the model's last linear layer once more, on an input of its own."""
    name = [name for name, layer in workload.model.named_modules() if isinstance(layer, nn.Linear)][-1]

    def side(model: nn.Module, batch: Pair) -> torch.Tensor:
        layer: Any = model.get_submodule(name)
        x = (torch.arange(layer.in_features, device=batch[0].device) % 3 - 0.75) / 4  # exact in every precision
        return layer(x[None].to(layer.weight.dtype)).float().square().mean()

    return SplitWorkload(workload.model, workload.batches, workload.loss, side=side)


WORKLOADS = {
    "mlp": regression(partial(_mlp, nn.Tanh)),
    "relu": regression(partial(_mlp, nn.ReLU)),
    "wide": regression(partial(_mlp, nn.Tanh, hidden=211)),
    "two_linears": regression(lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), (8, 8, 8)),
    "convolution": regression(_convolution),
    "reused": regression(Reused),
    "recomputed": regression(partial(Reused, reentrant=False, passes=1)),
    "recomputed_reentrant": regression(partial(Reused, reentrant=True, passes=1)),
    "frozen": regression(partial(Idle, frozen=True)),
    "unused": regression(partial(Idle, frozen=False)),
    "buffered": regression(Buffered),
    "waves": regression(Waves),
    "slivers": regression(_slivers),
    "matrices": regression(_matrices, (ROWS, INPUTS, 7)),
    "dropout": regression(partial(_mlp, lambda: nn.Sequential(nn.Tanh(), nn.Dropout(0.25)))),
}
