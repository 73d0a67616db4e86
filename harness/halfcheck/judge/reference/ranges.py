"""Where a step's values lie in the range of fp16: could it overflow, and what underflows?"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from halfcheck.judge.reference.noise import Mode
from halfcheck.judge.verdict import Layer

FP16 = torch.finfo(torch.float16)
FLUSHED_BELOW = FP16.smallest_normal * FP16.eps / 2  # half the smallest subnormal rounds to zero
PROBE_SCALE = 2.0**40  # so large that whatever the backward pass computes without the scale is negligible
MASK = torch.finfo(torch.float32).max / 2  # larger values are attention masks, made from their own dtype's limit


@dataclass
class Peaks:
    """The largest magnitudes that any framework could meet in a step."""

    forward: float
    backward: float
    """For a loss scale of 1."""

    def safe_scale(self, dtype: torch.dtype) -> float:
        """Up to this scale nothing overflows. The last doubling before the limit is left open for rounding."""
        limit = torch.finfo(dtype).max / 2
        return 0.0 if self.forward > limit else limit / self.backward if self.backward else math.inf


class _Largest(Mode):
    value = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view and "empty" not in func.__name__:
            for x in tree_leaves(result):
                if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel() and not x.is_sparse:
                    size = x.abs()
                    self.value = max(self.value, size.masked_fill_(~(size < MASK), 0).max().item())
        return result


def peaks(reference: Any, step: int) -> Peaks:
    forward, backward = _Largest(), _Largest()
    sums: dict[str, float] = defaultdict(float)  # a framework may add ranks and micro-batches before it divides
    for _, batch in reference.micro_batches(step):
        with forward:
            loss = reference.task(batch)
        seed = torch.tensor(PROBE_SCALE)
        with backward:
            loss.backward(seed)
        for name, gradient in reference.take_gradients():
            sums[name] += gradient.abs().max().item()
    return Peaks(forward.value, max([backward.value, *sums.values()]) / PROBE_SCALE)


@dataclass
class _Tally:
    nonzero: int = 0
    flushed: int = 0
    largest: float = 0.0

    def add(self, gradient: torch.Tensor) -> None:
        size = gradient.abs()
        nonzero = int(size.count_nonzero())
        self.nonzero += nonzero
        self.flushed += nonzero - int((size > FLUSHED_BELOW).count_nonzero())
        self.largest = max(self.largest, size.max().item())

    @property
    def share(self) -> float:
        return self.flushed / max(self.nonzero, 1)


def layers(reference: Any, step: int, scale: float) -> list[Layer]:
    """For each layer with weights, from the fp32 gradients at its weights and its output, times the scale."""
    weights: dict[str, _Tally] = defaultdict(_Tally)
    outputs: dict[str, _Tally] = defaultdict(_Tally)

    def watch(name: str, _: Any, __: Any, output: Any) -> None:
        for x in tree_leaves(output):
            if isinstance(x, torch.Tensor) and x.requires_grad:
                x.register_hook(lambda gradient: None if gradient is None else outputs[name].add(gradient))

    owners = {name: each for name, each in reference.task.model.named_modules() if list(each.parameters(False))}
    hooks = [module.register_forward_hook(partial(watch, name)) for name, module in owners.items()]
    for _, batch in reference.micro_batches(step):
        reference.task(batch).backward(torch.tensor(scale / reference.case.scenario.accumulation))
        for name, gradient in reference.take_gradients():
            weights[name.rpartition(".")[0]].add(gradient)
    for hook in hooks:
        hook.remove()
    found = []
    for name, module in owners.items():
        largest = max(weights[name].largest, outputs[name].largest)
        headroom = math.log2(FP16.max / largest) if 0 < largest < math.inf else None
        found.append(Layer(name or type(module).__name__, weights[name].share, outputs[name].share, headroom))
    return found
