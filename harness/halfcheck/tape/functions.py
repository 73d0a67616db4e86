"""Tapes the two ways in which a model shapes its own gradient: custom autograd functions and tensor hooks.

The backward pass of a function such as a straight-through estimator is not the derivative of its forward
pass. So a function goes on the tape as one call, which the replay makes again in fp32.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch.utils.checkpoint import CheckpointFunction

from halfcheck.spec.precision import HALF
from halfcheck.tape import randomness
from halfcheck.tape.modes import Deciding, Decisions
from halfcheck.tape.recorder import Recorder
from halfcheck.tape.tape import Constant, Operator, Value, flat
from halfcheck.torch_internals import FunctionBase, call_unwrapped


@dataclass(eq=False)
class CustomFunction:
    """One call of a custom autograd function, with what is needed to repeat it."""

    kind: Any
    """The subclass of `torch.autograd.Function`."""
    random_state: randomness.State
    """The states, before the call, of the generators that the function draws from."""
    half: torch.dtype | None = None
    """The half dtype that the function computed in, if it used one."""
    decisions: Decisions = field(default_factory=list)
    communicates: bool = False
    """Its forward pass talks to other ranks, so all ranks have to call it equally often."""
    body: list[Operator] = field(default_factory=list)
    """The operators of its forward pass, if the recorder keeps those."""
    results: list[Value | None] = field(default_factory=list)
    """The value that the body gives each result."""

    def call(self, args: list[Any], kwargs: dict[str, Any], pinned: bool) -> Any:
        """Call the function again. If `pinned`, its roundings to integers and its comparisons fall as they did."""
        deciding = Deciding(self.decisions) if pinned and self.decisions else nullcontext()
        with randomness.restored(self.random_state), deciding:
            return self.kind.apply(*args, **kwargs)


def name_of_kernel(function: Any) -> str:
    """Return the name by which a user knows a custom function or an operator."""
    return function.kind.__name__ if isinstance(function, CustomFunction) else str(function)


def look_up_apply_at_each_call() -> None:
    """Make `Function.apply` a Python method, so that it can be wrapped later. From torch 2.16, it is a builtin.

    Call this function before a model is imported, since a model may bind `apply` as it is imported.
    """
    function = torch.autograd.Function
    if not isinstance(vars(function)["apply"], classmethod):
        function.apply = classmethod(lambda kind, *args, **kwargs: super(function, kind).apply(*args, **kwargs))  # type: ignore


@contextmanager
def intercepted(recorder: Recorder) -> Iterator[None]:
    """Wrap `Function.apply` and `Tensor.register_hook` in this context, since a dispatch mode sees neither."""
    register_hook = torch.Tensor.register_hook

    def recorded_hook(tensor: torch.Tensor, hook: Callable[..., Any]) -> Any:
        recorder.add_hook(tensor, hook)
        return register_hook(tensor, hook)

    def recorded_apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
        return apply(recorder, kind, args, kwargs)

    with (
        # Patching the base class also catches `apply` methods that were bound before the recording began.
        mock.patch.object(FunctionBase, "apply", classmethod(recorded_apply)),
        mock.patch.object(torch.Tensor, "register_hook", recorded_hook),
    ):
        yield


def apply(recorder: Recorder, kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a custom function, and tape it as one call unless it runs layers of the model."""
    with recorder.paused():
        function = CustomFunction(kind, randomness.snapshot())
        call = recorder.call(function, args, kwargs)
    start = len(recorder.operators)
    # Like the function's own node, a recomputed block gets a gradient only if one of its inputs needs one.
    input_needs_gradient = recorder.recomputing or any(getattr(x, "requires_grad", False) for x in args)
    gets_gradient = call.differentiable and input_needs_gradient
    if gets_gradient and kind is CheckpointFunction:  # with gradients on, the block's own no_grad sections show
        args = (torch.enable_grad()(args[0].__call__), *args[1:])
    with recorder.tentatively() as undo:
        with recorder.recomputation(gets_gradient and kind is not CheckpointFunction), Deciding() as deciding:
            result = call_unwrapped(kind, *args, **kwargs)
            results = recorder.results_of_body(list(flat([result])))
        inner = recorder.operators[start:]
        if kind.__name__.startswith("GeneratedBackwardFor"):  # a torch.library operator, which is on the tape itself
            return result
        if is_checkpoint(kind, args) or _reads_more(call, inner) or (is_handed_code(args) and _reads_half(inner)):
            recorder.reentrant = True  # as checkpointing does; the layers stay on the tape
            return result
        if not call.inputs:
            return result
        if results is not None:
            function.body, function.results = inner, results
        undo()
    dtypes = (value.dtype for operator in inner for value in operator.outputs if value)
    function.half = next((dtype for dtype in dtypes if dtype in HALF), None)
    function.decisions, function.communicates = deciding.made, deciding.has_communicated
    function.random_state = randomness.drawn_from(function.random_state, deciding.has_drawn)
    with recorder.paused():
        recorder.append(call, result)
    call.written = [value for value in call.inputs if any(value in operator.written for operator in inner)]
    return result


def is_handed_code(args: tuple[Any, ...]) -> bool:
    """Classes and members of enumerations, such as `ReduceOp.SUM`, can be called too, and are settings."""
    return any(callable(x) and not isinstance(x, type) and not hasattr(type(x), "__members__") for x in args)


def is_checkpoint(kind: Any, args: tuple[Any, ...]) -> bool:
    """Tell whether a custom function is sure to run layers. Other code, such as a rounding rule, is a part of it."""
    if kind is CheckpointFunction or any(isinstance(getattr(x, "__self__", x), torch.nn.Module) for x in args):
        return True
    # Some checkpoints are handed their block's weights beside its input, and those look like arguments.
    has_python_code = is_handed_code(tuple(x for x in args if not inspect.isbuiltin(x)))
    tensors = [x for x in args if torch.is_tensor(x)]
    return has_python_code and len(tensors) > 1 and any(isinstance(x, torch.nn.Parameter) for x in tensors)


def _reads_half(inner: list[Operator]) -> bool:
    """Tell whether operators read a half constant, such as a frozen weight. A new call would not find it in fp32."""
    arguments = flat(x for operator in inner for x in operator.args)
    return any(isinstance(x, torch.Tensor | Constant) and x.dtype in HALF for x in arguments)


def _reads_more(call: Operator, inner: list[Operator]) -> bool:
    """Tell whether the operators inside a call read a value that is neither an argument nor their own result."""
    known = {*call.inputs, *flat(operator.outputs for operator in inner)}
    return any(value not in known for operator in inner for value in operator.inputs)
