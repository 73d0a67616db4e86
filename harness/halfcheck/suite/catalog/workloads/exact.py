"""Workloads whose gradients are exact in every precision, on any hardware.

The loss is linear in the weights, so a gradient element is an input times a power of two, and the
inputs are small multiples of 1/4. Only bookkeeping can make such a gradient differ from fp32's.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product, starmap

import torch
from torch import nn

from halfcheck.spec.case import Case
from halfcheck.spec.precision import roundoff
from halfcheck.suite.adapter.task import SplitWorkload, Workload

LARGEST_INPUT = 3  # in quarters
SLOPE = 2.0**-4  # of the loss in each output: leaves room for the scale to grow
# The largest factor that keeps an input finite in fp16, and one that leaves it subnormal there.
INPUT_FACTORS = {"huge": 2.0**15, "tiny": 2.0**-18, "zero": 0.0}


class ParallelLinears(nn.Module):
    """Linear layers side by side, on slices of the input."""

    def __init__(self, *layers: nn.Linear) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.widths = [layer.in_features for layer in layers]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = x.split(self.widths, dim=1)
        return torch.cat([layer(part) for layer, part in zip(self.layers, parts, strict=True)], dim=1)


def ledger(case: Case) -> Workload:
    # 37 parameters, which no usual number of ranks divides. A column of the first or last layer is one element.
    return _linear(case, ParallelLinears(nn.Linear(7, 1), nn.Linear(5, 3), nn.Linear(11, 1, bias=False)))


def one_weight(case: Case) -> Workload:
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)  # from zero, even a tiny first update shows in fp32
    return _linear(case, ParallelLinears(layer))


class Branches(nn.Module):
    """A main part, and a branch that runs only where it is asked for."""

    WIDTH = 12

    def __init__(self) -> None:
        super().__init__()
        self.main = ParallelLinears(nn.Linear(7, 1), nn.Linear(5, 3))
        self.branch = nn.Linear(self.WIDTH, 3)

    def forward(self, x: torch.Tensor, with_branch: bool = False) -> torch.Tensor:
        return torch.cat([self.main(x), self.branch(x)], dim=1) if with_branch else self.main(x)


def side_loss(case: Case) -> Workload:
    return SplitWorkload(
        Branches(),
        _inputs(case, Branches.WIDTH),
        lambda model, x: _loss(case, model(x)),
        side=lambda model, x: _loss(case, model.branch(x)),
    )


def _idle(is_used: Callable[[int, int, int], bool]) -> Callable[[Case], Workload]:
    """Return a workload whose branch runs where `is_used(step, micro_batch, rank)` holds."""

    def build(case: Case) -> Workload:
        turns = product(range(1, case.scenario.steps + 1), range(case.scenario.accumulation), range(case.ranks))
        batches = zip(_inputs(case, Branches.WIDTH), starmap(is_used, turns), strict=True)
        return Workload(Branches(), batches, lambda model, batch: _loss(case, model(*batch)))

    return build


WORKLOADS = {
    "ledger": ledger,
    "one_weight": one_weight,
    "side_loss": side_loss,
    # Used throughout, idle, in the first micro-batch, in the second, idle again.
    "idle_steps": _idle(lambda step, micro, rank: step == 1 or (step, micro) in ((3, 0), (4, 1))),
    # Used throughout, on the first rank, on the others, nowhere.
    "idle_ranks": _idle(lambda step, micro, rank: step == 1 or (step, bool(rank)) in ((2, False), (3, True))),
}


def is_exact(case: Case) -> bool:
    """Tell whether every partial sum over ranks and micro-batches fits the significand. No fp8 cast is exact."""
    terms = case.ranks * case.scenario.accumulation
    fits = LARGEST_INPUT * _odd_part(terms) * terms <= 1 / roundoff(case.dtype)
    return case.scenario.workload in WORKLOADS and fits and not case.policy.fp8_multiple


def _odd_part(number: int) -> int:
    return number // (number & -number)


def _linear(case: Case, model: ParallelLinears) -> Workload:
    return Workload(model, _inputs(case, sum(model.widths)), lambda model, x: _loss(case, model(x)))


def _loss(case: Case, outputs: torch.Tensor) -> torch.Tensor:
    # The odd factor cancels the one in the mean over ranks and micro-batches, so that dividing is exact.
    return outputs.float().sum() * (SLOPE * _odd_part(case.ranks * case.scenario.accumulation))


def _inputs(case: Case, width: int) -> Iterator[torch.Tensor]:
    scenario = case.scenario
    signs = 1 - 2 * (torch.arange(width) % 2)  # fixed for a column, so that no gradient cancels to zero
    for step in range(1, scenario.steps + 1):
        x = torch.randint(1, LARGEST_INPUT + 1, (scenario.accumulation, case.ranks, 1, width)) * signs / 4
        for event in scenario.events:
            if event.step == step and event.kind in INPUT_FACTORS:
                x *= INPUT_FACTORS[event.kind]
            if event.step == step and event.kind == "element":
                # In fp16 the loss stays finite and only the scaled gradient overflows. bf16 has fp32's range.
                size = INPUT_FACTORS["huge"] if case.precision == "fp16" else math.inf
                x[..., event.column] = 0
                x[event.micro, event.rank, 0, event.column] = size * signs[event.column]
        yield from x.flatten(0, 1)
