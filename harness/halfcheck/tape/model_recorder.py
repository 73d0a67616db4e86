"""Records one forward pass of a given model on a tape."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from halfcheck import torch_internals
from halfcheck.tape import functions
from halfcheck.tape.recorder import Recorder
from halfcheck.tape.tape import Operator, Tape, Value, needed
from halfcheck.tensors.values import floats, total


class ModelRecorder(Recorder):
    """Tapes the operators that run inside `recording()` and depend on a weight of the model."""

    def __init__(self, model: nn.Module, data: Sequence[torch.Tensor] = (), fp8_layers: Collection[str] = ()) -> None:
        """Also tape whatever depends on the tensors in `data`, instead of keeping it as a constant.

        The operators of the layers that `fp8_layers` names are marked as theirs.
        """
        super().__init__()
        self._model = model
        self._fp8_layers = fp8_layers
        self._fp8_layer_start = 0  # the position of the running one's first operator
        self._in_fp8_layers: dict[Operator, str] = {}
        self._layers: dict[str, list[Value]] = defaultdict(list)
        self._totals: list[float] = []
        self._data = {self.new_value(tensor): tensor for tensor in data}
        self._weights: dict[Value, str] = {}
        for name, weight in model.named_parameters():
            self._weights[self.new_value(weight)] = name
            for hook in torch_internals.gradient_hooks(weight):
                self.add_hook(weight, hook)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in self._model.named_modules():
                stack.enter_context(module.register_forward_hook(partial(self._after_layer, name)))
                if name in self._fp8_layers:
                    stack.enter_context(module.register_forward_pre_hook(self._before_fp8_layer))
            stack.enter_context(functions.intercepted(self))
            stack.enter_context(self)
            yield

    def finish(self, loss: torch.Tensor) -> Tape:
        """Return the tape of all that was recorded so far."""
        result = self._encode(loss)
        if not isinstance(result, Value):  # no weight had a part in this loss
            result = self._constant(result)
        tape = Tape(
            operators=[],
            weights=self._weights,
            data=self._data,
            loss=result,
            hooks={value: list(hooks) for value, hooks in self._hooks.items()},
            buffers={},
            layers=dict(self._layers),
            fingerprint=hash((*self._totals, loss.item())),
            chooses=self._chooses,
            reentrant=self.reentrant,
            in_fp8_layers=dict(self._in_fp8_layers),
        )
        return self.with_buffers(tape)

    def with_buffers(self, tape: Tape) -> Tape:
        """Return the tape with the buffers as they are now, and with all operators that led to them."""
        buffers = {name: self._encode(x) for name, x in self._model.named_buffers(remove_duplicate=False)}
        results = [tape.loss, *(x for x in buffers.values() if isinstance(x, Value))]
        return replace(tape, operators=needed(self.operators, results), buffers=buffers)

    def _before_fp8_layer(self, *_: Any) -> None:
        self._fp8_layer_start = len(self.operators)

    def _after_layer(self, name: str, module: nn.Module, _: Any, output: Any) -> None:
        if torch_internals.in_backward_pass():  # checkpointing runs the layer again in a backward pass
            return
        if name in self._fp8_layers:
            self._in_fp8_layers |= dict.fromkeys(self.operators[self._fp8_layer_start :], name)
        tensors = floats(output)
        with self.paused():
            self._totals += (total(x).item() for x in tensors)
        if torch_internals.direct_parameters(module):
            self._layers[name] += (self.values[id(x)] for x in tensors if id(x) in self.values)
