"""Finds where in the backward pass a gradient goes wrong.

Once the judge has found a gradient that nothing explains, the script takes one more step. In that step, the gradient of
every taped value is folded into a few numbers, in the real backward pass and in the replays alike.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from halfcheck.record.kernels import Culprit
from halfcheck.replay import noise
from halfcheck.script.probe import callers
from halfcheck.script.probe.names import WeightNames
from halfcheck.script.probe.passes import TapedPass
from halfcheck.script.probe.patcher import Patcher
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.tape.tape import Operator, Tape, Value

BUCKETS = 251  # a prime, so that no common size lines its rows up with them
SAMPLES = 4
Folded = dict[Value, torch.Tensor]


@dataclass(frozen=True)
class Reader:
    """Who read a value in the forward pass, and so hands it a gradient in the backward pass."""

    module: nn.Module | None
    place: str
    is_compiled: bool


@dataclass(kw_only=True)
class GradientTrace:
    """Does nothing until it is started."""

    patcher: Patcher
    recorder: ScriptRecorder
    names: WeightNames
    _readers: dict[Value, dict[Reader, None]] = field(default_factory=lambda: defaultdict(dict))
    _real: dict[Any, Folded] = field(default_factory=lambda: defaultdict(dict))  # by pass

    def start(self) -> None:
        self.recorder.on_read = self._note_read

    def culprit(self, taped: TapedPass) -> Culprit | None:
        """Return the last part of the forward pass whose incoming gradient is right, and whose outgoing one is not."""
        real = self._real.get(taped)
        if not real:
            return None
        true = _replayed(taped, None)
        samples = [_replayed(taped, noise.Noise(f"trace {number}")) for number in range(SAMPLES)]
        floor = noise.SCALAR_ROUNDINGS * taped.unit
        errors, wrong = {taped.tape.loss: 0.0}, set()
        for value in real.keys() & true.keys():
            errors[value] = _distance(real[value], true[value])
            spread = max((_distance(each[value], true[value]) for each in samples if value in each), default=0.0)
            if errors[value] > noise.MARGIN * spread + floor:
                wrong.add(value)
        for value in _first_wrong(taped.tape, wrong):
            readers = list(self._readers[value])
            is_compiled = any(reader.is_compiled for reader in readers)
            results = _results_of_readers(taped.tape, value)
            # The error has to arise here. A result that was not measured may hide where it really does.
            incoming = [errors.get(result, 0.0 if is_compiled else float("inf")) for result in results]
            if errors[value] > noise.MARGIN * max(incoming, default=0.0):
                return Culprit([self._describe(reader) for reader in readers], errors[value], is_compiled)
        return None

    def _note_read(self, value: Value, tensor: torch.Tensor) -> None:
        if not tensor.requires_grad:
            return
        if value not in self._readers:
            with self.patcher.bypassed():
                _on_gradient(tensor, partial(self._note_gradient, value))
        compiled_at = self.recorder.scope.compiled_at
        if compiled_at:
            self._readers[value][Reader(None, compiled_at, True)] = None
        else:
            self._readers[value][Reader(callers.running_module(), callers.source_line(), False)] = None

    def _note_gradient(self, value: Value, gradient: torch.Tensor) -> None:
        if running := self.recorder.scope.running_pass:
            with self.patcher.unobserved():
                self._real[running.source][value] = _fold(gradient)

    def _describe(self, reader: Reader) -> str:
        if reader.is_compiled:
            return f"the compiled code at {reader.place}"
        if reader.module is None:
            return f"the code at {reader.place}"
        return f"{self.names.of_module(reader.module)} at {reader.place}"


def _replayed(taped: TapedPass, errors: noise.Noise | None) -> Folded:
    folded: Folded = {}

    def note(value: Value, gradient: torch.Tensor) -> None:
        folded[value] = folded.get(value, 0) + _fold(gradient)

    def watch(_: Operator, value: Value, tensor: torch.Tensor) -> None:
        if tensor.requires_grad:
            _on_gradient(tensor, partial(note, value))

    taped.replay_with_all_factors(errors, watch, note)
    return folded


def _on_gradient(tensor: torch.Tensor, note: Callable[[torch.Tensor], None]) -> None:
    """Call `note` with the gradient of a tensor as it is now, after the script's own hooks have changed it."""

    def note_any(gradient: torch.Tensor | None) -> None:
        if gradient is not None and not gradient.is_sparse:
            note(gradient)

    position = tensor.output_nr
    if tensor.grad_fn:
        tensor.grad_fn.register_prehook(lambda gradients: note_any(gradients[position]))
    else:
        tensor.register_hook(note_any)


def _fold(gradient: torch.Tensor) -> torch.Tensor:
    values = gradient.detach().real.float().reshape(-1)
    return F.pad(values, (0, -len(values) % BUCKETS)).view(-1, BUCKETS).sum(0)


def _distance(folded: torch.Tensor, true: torch.Tensor) -> float:
    return float((folded - true).norm() / true.norm().clamp(min=torch.finfo(torch.float32).tiny))


def _first_wrong(tape: Tape, wrong: set[Value]) -> list[Value]:
    """Return the wrong values into which no wrong gradient flows, in the order of the backward pass."""
    behind_wrong: set[Value] = set()
    for operator in reversed(tape.operators):
        if any(result in wrong or result in behind_wrong for result in operator.outputs):
            behind_wrong.update(operator.inputs)
    in_order = dict.fromkeys(value for operator in reversed(tape.operators) for value in operator.inputs)
    return [value for value in in_order if value in wrong and value not in behind_wrong]


def _results_of_readers(tape: Tape, value: Value) -> Iterable[Value]:
    readers = [operator for operator in tape.operators if value in operator.inputs and operator.differentiable]
    return [result for operator in readers for result in operator.outputs if result and tape.uses[result]]
