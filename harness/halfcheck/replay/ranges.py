"""Where a step's values lie in the range of fp16: could it overflow, and what underflows?"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from halfcheck.replay import logits
from halfcheck.replay.interface import Layer, Peaks
from halfcheck.replay.replay import MASKED, Replay
from halfcheck.replay.weights import ReplayWeights, Sink
from halfcheck.spec.formats import FP16
from halfcheck.spec.precision import HALF
from halfcheck.tape.modes import Mode
from halfcheck.tape.schemas import schema_of
from halfcheck.tape.tape import Operator, Tape, Value, flat

PROBE_SCALE = 2.0**40  # so large that whatever the backward pass computes without the scale is negligible
MASK = -MASKED / PROBE_SCALE**0.5  # larger magnitudes are attention masks, or multiples of them


class _Largest(Mode):
    value = 0.0

    def add(self, x: Any) -> None:
        if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel() and not x.is_sparse:
            size = x.detach().abs()
            self.value = max(self.value, size.masked_fill_(~(size < MASK), 0).max().item())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view and schema_of(func).reads_values and "empty" not in func.__name__:
            for x in flat([result]):
                self.add(x)
        return result


def peaks(tapes: Iterable[Tape], weights: Callable[[Sink], ReplayWeights], factor: float = 1.0) -> Peaks:
    """Return the peaks of these passes, each with its loss times `factor`."""
    forward, backward = _Largest(), _Largest()
    sums: dict[str, float] = defaultdict(float)  # a framework may add ranks and micro-batches before it divides

    def watch(operator: Operator, value: Value, tensor: torch.Tensor) -> None:
        if value.dtype in HALF or getattr(operator.function, "half", None):
            forward.add(tensor)

    def add(name: str, gradient: torch.Tensor) -> None:
        sums[name] += gradient.abs().max().item()

    for tape in tapes:
        replay = Replay(logits.in_chunks(tape), weights(add), watch=watch)
        with backward:
            replay.backward(PROBE_SCALE * factor)
    return Peaks(forward.value, max([backward.value, *sums.values()]) / PROBE_SCALE)


@dataclass
class _Tally:
    nonzero: int = 0
    flushed: int = 0
    largest: float = 0.0

    def add(self, gradient: torch.Tensor | None) -> None:
        if gradient is None:
            return
        size = gradient.abs()
        nonzero = int(size.count_nonzero())
        self.nonzero += nonzero
        self.flushed += nonzero - int((size > FP16.flushed_below).count_nonzero())
        self.largest = max(self.largest, size.max().item() if nonzero else 0)

    @property
    def share(self) -> float:
        return self.flushed / max(self.nonzero, 1)


def layers(
    tapes: Iterable[Tape], names: Iterable[str], weights: Callable[[Sink], ReplayWeights], scale: float
) -> list[Layer]:
    """Measure each layer with weights, by the fp32 gradients at its weights and its output, times the scale."""
    owners = {name.rpartition(".")[0]: _Tally() for name in names}
    outputs: dict[str, _Tally] = defaultdict(_Tally)

    def watch(names: dict[Value, str], _: Operator, value: Value, tensor: torch.Tensor) -> None:
        if value in names and tensor.requires_grad:
            tensor.register_hook(outputs[names[value]].add)

    tallied = weights(lambda name, gradient: owners[name.rpartition(".")[0]].add(gradient))
    for tape in tapes:
        layer_of = {value: name for name, values in tape.layers.items() for value in values}
        Replay(tape, tallied, watch=partial(watch, layer_of)).backward(scale)
    found = []
    for name, own in owners.items():
        largest = max(own.largest, outputs[name].largest)
        headroom = math.log2(FP16.largest / largest) if 0 < largest < math.inf else None
        found.append(Layer(name or "the model itself", own.share, outputs[name].share, headroom))
    return found
