"""Records operators as they run. A subclass decides which tensors a tape starts from."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.tape import randomness
from halfcheck.tape.modes import Mode
from halfcheck.tape.schemas import schema_of
from halfcheck.tape.tape import Operator, Value, flat, mapped
from halfcheck.tensors.store import LazyTensor

aten = torch.ops.aten


class Recorder(Mode):
    """A dispatch mode that tapes each operator which reads a taped tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: list[Operator] = []
        self.values: dict[int, Value] = {}
        """What each taped tensor holds now, by the tensor's id."""
        self.overwritten: dict[int, Value] = {}
        """The whole memory of each constant that a taped operator wrote to."""
        self.recomputing = False
        """Gradients are off only because the backward pass will compute these operators again."""
        self.reentrant = False
        """A custom function has run layers of the model, as reentrant activation checkpointing does."""
        self._alive: list[torch.Tensor] = []  # so that no id or address is used twice
        self._replaced: list[tuple[torch.Tensor, Value | None]] | None = None
        self._detached_from: dict[Value, Value] = {}
        self._hooks: dict[Value, list[Callable[..., Any]]] = defaultdict(list)
        self._chooses = False
        self._paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Tape nothing in this context."""
        was_paused = self._paused
        self._paused = True
        try:
            yield
        finally:
            self._paused = was_paused

    @contextmanager
    def recomputation(self, enabled: bool) -> Iterator[None]:
        """Set `recomputing` in this context."""
        was_recomputing = self.recomputing
        self.recomputing = enabled
        try:
            yield
        finally:
            self.recomputing = was_recomputing

    @contextmanager
    def tentatively(self) -> Iterator[Callable[[], None]]:
        """Yield a function that removes from the tape everything that has been recorded in this context."""
        start = len(self.operators)
        overwritten = dict(self.overwritten)
        outer = self._replaced
        replaced = [] if outer is None else outer
        self._replaced = replaced
        mark = len(replaced)

        def undo() -> None:
            del self.operators[start:]
            self.overwritten = overwritten
            while len(replaced) > mark:
                tensor, earlier = replaced.pop()
                if earlier:
                    self.values[id(tensor)] = earlier
                else:
                    del self.values[id(tensor)]

        try:
            yield undo
        finally:
            self._replaced = outer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        schema = schema_of(func)
        if self._paused or not schema.reads_values or not any(map(self.is_taped, flat((*args, *kwargs.values())))):
            return func(*args, **kwargs)
        written = [self._writable(x) for x in self._targets(func, args, kwargs) if is_float(x)]
        operator = self.call(func, args, kwargs)
        at = schema.dropout_position
        if at is not None and at < len(args) and args[at]:
            operator.random_state = randomness.state_for(args[0].device)
        result = func(*args, **kwargs)
        self.append(operator, result, schema.draws)
        operator.written = written
        if schema.rectifies:
            operator.kept[0] = self._keep(result > 0)
        if schema.jumps:
            operator.kept[0] = self._keep(result)
        if func.overloadpacket in (aten.rrelu_with_noise, aten.rrelu_with_noise_):
            operator.kept[0] = self._keep(args[1])
        if func is aten.detach.default:
            (source,) = operator.inputs
            self._detached_from[self.values[id(result)]] = self._detached_from.get(source, source)
        return result

    def call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Operator:
        """Describe a call that is about to be made. `append` puts it on the tape once it has results."""
        args = tuple(mapped(self._encode, args))
        kwargs = dict(zip(kwargs, mapped(self._encode, kwargs.values()), strict=True))
        inputs = [x for x in flat((*args, *kwargs.values())) if isinstance(x, Value)]
        differentiable = torch.is_grad_enabled() or self.recomputing
        return Operator(function, args, kwargs, inputs, outputs=[], differentiable=differentiable)

    def append(self, operator: Operator, result: Any, drawn: bool = False) -> None:
        """Put a call on the tape, with its results."""
        for position, output in enumerate(flat([result])):
            operator.outputs.append(self.new_value(output) if is_float(output) else None)
            discrete = output is not None and not is_float(output)
            follows_from_mask = operator.function is aten.native_dropout.default and not discrete
            if isinstance(output, torch.Tensor) and (drawn or discrete) and not follows_from_mask:
                operator.kept[position] = self._keep(output)
            if drawn or (discrete and _is_choice(operator)):
                self._chooses = True
        self.operators.append(operator)

    def new_value(self, tensor: torch.Tensor) -> Value:
        """Return a new value, which stands for this tensor from now on."""
        self._hold(tensor)
        if self._replaced is not None:
            self._replaced.append((tensor, self.values.get(id(tensor))))
        value = Value(tensor.dtype, self._memory(tensor), () if tensor.is_nested else tensor.shape)
        self.values[id(tensor)] = value
        return value

    def results_of_body(self, results: list[Any]) -> list[Value | None] | None:
        """Return the values of a custom function's results, or None if its operators need not be kept."""
        return None

    def add_hook(self, tensor: torch.Tensor, hook: Callable[..., Any]) -> None:
        if value := self.values.get(id(tensor)):
            self._hooks[value].append(hook)

    def _hold(self, tensor: torch.Tensor) -> None:
        """Make sure that no other tensor is taken for this one because it has the same id."""
        self._alive.append(tensor)

    def _copy(self, tensor: torch.Tensor) -> Any:
        return tensor.detach().clone()

    def _keep(self, result: torch.Tensor) -> LazyTensor:
        """Return a copy of a result that was drawn or chosen."""
        return result.detach().clone()

    def _memory(self, tensor: torch.Tensor) -> int:
        """Return a number that is the same for all views of one storage."""
        return torch_internals.storage_address(tensor) if tensor.layout == torch.strided else id(tensor)

    def _targets(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
        """Yield the arguments that an operator writes to."""
        return arguments_at(schema_of(func).written, args, kwargs)

    def is_taped(self, x: Any) -> bool:
        return id(x) in self.values or (bool(self.overwritten) and is_float(x) and self._memory(x) in self.overwritten)

    def _encode(self, x: Any) -> Any:
        """Return the value that stands for a taped tensor, a copy of any other tensor, and all else as it is."""
        if not self.is_taped(x):
            return self._copy(x) if isinstance(x, torch.Tensor) else x
        value = self.values.get(id(x))
        if value is None:  # a view of a constant that a taped operator has written to
            whole = self.overwritten[self._memory(x)]
            value = self.new_value(x)
            args = (whole, x.shape, x.stride(), x.storage_offset())
            view = Operator(aten.as_strided.default, args, {}, inputs=[whole], outputs=[value], differentiable=True)
            self.operators.append(view)
        # Autograd detaches the results that it saves, and attaches them again for a gradient inside the pass.
        return self._detached_from.get(value, value) if x.grad_fn else value

    def _writable(self, x: torch.Tensor) -> Value:
        """Put the memory of a constant on the tape before it is written, so that all of its views follow."""
        if not self.is_taped(x):
            whole = x.new_empty(0).set_(x.untyped_storage())
            self.overwritten[self._memory(x)] = self._constant(whole.clone(), self._memory(x))
        return self._encode(x)

    def _constant(self, x: torch.Tensor, memory: int = 0) -> Value:
        value = Value(x.dtype, memory)
        self._append_constant(x, value)
        return value

    def _append_constant(self, x: torch.Tensor, value: Value) -> None:
        """Put an operator on the tape that gives `value` the contents of `x`."""
        self.operators.append(Operator(aten.clone.default, (x,), {}, inputs=[], outputs=[value], differentiable=True))


def arguments_at(places: Iterable[tuple[int, str]], args: Any, kwargs: dict[str, Any]) -> Iterator[Any]:
    """Yield the arguments of a call that have these positions or names."""
    return flat(args[position] if position < len(args) else kwargs.get(name) for position, name in places)


def is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def _is_choice(operator: Operator) -> bool:
    """Tell a discrete result from the seeds and workspaces that fused kernels keep for their backward pass."""
    return not any(word in str(operator.function) for word in ("attention", "rnn", "batch_norm", "dropout", "pool"))
