"""Records a forward pass on a tape."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from halfcheck.trace import functions
from halfcheck.trace.modes import Mode
from halfcheck.trace.observer import floats, total
from halfcheck.trace.schemas import schema_of
from halfcheck.trace.tape import Operator, Tape, Value, flat, mapped, needed

aten = torch.ops.aten


class Recorder(Mode):
    """Tapes the operators that run inside `recording()` and depend on a weight of the model."""

    def __init__(self, model: nn.Module, data: Sequence[torch.Tensor] = ()) -> None:
        """What depends on the tensors in `data` is taped too, instead of being kept as a constant."""
        super().__init__()
        self.operators: list[Operator] = []
        self.values: dict[int, Value] = {}
        """What each taped tensor holds now, by the tensor's id."""
        self.overwritten: dict[int, Value] = {}
        """The whole memory of each constant that a taped operator wrote to."""
        self.recomputing = False
        """Gradients are off only because the backward pass will compute these operators again."""
        self.reentrant = False
        self._model = model
        self._alive: list[torch.Tensor] = []  # so that no id or address is used twice
        self._detached_from: dict[Value, Value] = {}
        self._hooks: dict[Value, list[Callable[..., Any]]] = defaultdict(list)
        self._layers: dict[str, list[Value]] = defaultdict(list)
        self._totals: list[float] = []
        self._chooses = self._paused = False
        self._data = {self.new_value(tensor): tensor for tensor in data}
        self._weights: dict[Value, str] = {}
        for name, weight in model.named_parameters():
            self._weights[self.new_value(weight)] = name
            for hook in (weight._backward_hooks or {}).values():
                self.add_hook(weight, hook)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in self._model.named_modules():
                stack.enter_context(module.register_forward_hook(partial(self._after_layer, name)))
            stack.enter_context(functions.intercepted(self))
            stack.enter_context(self)
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        was, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was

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
        )
        return self.with_buffers(tape)

    def with_buffers(self, tape: Tape) -> Tape:
        """Return the tape with the buffers as they are now, and with all operators that led to them."""
        buffers = {name: self._encode(x) for name, x in self._model.named_buffers(remove_duplicate=False)}
        results = [tape.loss, *(x for x in buffers.values() if isinstance(x, Value))]
        return replace(tape, operators=needed(self.operators, results), buffers=buffers)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, schema_of(func)
        if self._paused or not schema.reads_values or not any(map(self._is_taped, flat((*args, *kwargs.values())))):
            return func(*args, **kwargs)
        targets = flat(
            args[position] if position < len(args) else kwargs.get(name) for position, name in schema.written
        )
        written = [self._writable(x) for x in targets if _is_float(x)]
        operator = self.call(func, args, kwargs)
        result = func(*args, **kwargs)
        self.append(operator, result, schema.draws)
        operator.written = written
        if schema.rectifies:
            operator.kept[0] = result > 0
        if schema.jumps:
            operator.kept[0] = result.detach().clone()
        if func.overloadpacket in (aten.rrelu_with_noise, aten.rrelu_with_noise_):
            operator.kept[0] = args[1].clone()
        if func is aten.detach.default:
            self._detached_from[self.values[id(result)]] = self._detached_from.get(*operator.inputs * 2)
        return result

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Operator:
        """Write down a call that is about to be made."""
        args = tuple(mapped(self._encode, args))
        kwargs = dict(zip(kwargs, mapped(self._encode, kwargs.values()), strict=True))
        inputs = [x for x in flat((*args, *kwargs.values())) if isinstance(x, Value)]
        return Operator(function, args, kwargs, inputs, [], torch.is_grad_enabled() or self.recomputing)

    def append(self, operator: Operator, result: Any, drawn: bool = False) -> None:
        """Put a call on the tape, with its results."""
        for position, output in enumerate(flat([result])):
            operator.outputs.append(self.new_value(output) if _is_float(output) else None)
            discrete = output is not None and not _is_float(output)
            if isinstance(output, torch.Tensor) and (drawn or discrete):
                operator.kept[position] = output.detach().clone()
            self._chooses |= drawn or (discrete and _is_choice(operator))
        self.operators.append(operator)

    def new_value(self, tensor: torch.Tensor) -> Value:
        self._alive.append(tensor)
        value = self.values[id(tensor)] = Value(tensor.dtype, _memory(tensor))
        return value

    def add_hook(self, tensor: torch.Tensor, hook: Callable[..., Any]) -> None:
        if value := self.values.get(id(tensor)):
            self._hooks[value].append(hook)

    def _is_taped(self, x: Any) -> bool:
        return id(x) in self.values or (bool(self.overwritten) and _is_float(x) and _memory(x) in self.overwritten)

    def _encode(self, x: Any) -> Any:
        """Return the value that stands for a taped tensor, a copy of any other tensor, and all else as it is."""
        if not self._is_taped(x):
            return x.detach().clone() if isinstance(x, torch.Tensor) else x
        if (value := self.values.get(id(x))) is None:
            whole, value = self.overwritten[_memory(x)], self.new_value(x)
            layout = (x.shape, x.stride(), x.storage_offset())
            self.operators.append(Operator(aten.as_strided.default, (whole, *layout), {}, [whole], [value], True))
        # Autograd detaches the results that it saves, and attaches them again for a gradient inside the pass.
        return self._detached_from.get(value, value) if x.grad_fn else value

    def _writable(self, x: torch.Tensor) -> Value:
        """Put the memory of a constant on the tape before it is written, so that all of its views follow."""
        if not self._is_taped(x):
            whole = x.new_empty(0).set_(x.untyped_storage())
            self.overwritten[_memory(x)] = self._constant(whole.clone(), _memory(x))
        return self._encode(x)

    def _constant(self, x: torch.Tensor, memory: int = 0) -> Value:
        value = Value(x.dtype, memory)
        self.operators.append(Operator(aten.clone.default, (x,), {}, [], [value], True))
        return value

    def _after_layer(self, name: str, module: nn.Module, _: Any, output: Any) -> None:
        if torch._C._current_graph_task_id() >= 0:  # checkpointing runs the layer again in a backward pass
            return
        tensors = floats(output)
        with self.paused():
            self._totals += map(total, tensors)
        if module._parameters:
            self._layers[name] += (self.values[id(x)] for x in tensors if id(x) in self.values)


def _is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def _is_choice(operator: Operator) -> bool:
    """Tell a discrete result from the seeds and workspaces that fused kernels keep for their backward pass."""
    return not any(word in str(operator.function) for word in ("attention", "rnn", "batch_norm", "dropout", "pool"))
