"""Every private or undocumented name of torch that the harness uses. No other module of the harness may use one.

Any release of torch may move such a name. Importing this module never fails for that. Instead, each command calls
`check` at its start, and gets one error that lists what is missing.
"""

import functools
import importlib
import inspect
import pickle
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from halfcheck.errors import BadInput

_missing_at_import: list[str] = []


def _find(name: str) -> Any:
    """Return the object with this dotted name. A missing one gives a placeholder, and `check` reports it."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        _missing_at_import.append(name.replace(":", "."))
        return type("Missing", (), {})  # a class, so that it can still be subclassed


def _find_now(name: str) -> Any:
    """Return an object whose import is too slow for `check`."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise _unsupported([name.replace(":", ".")]) from None


tree_leaves = _find("torch.utils._pytree:tree_leaves")
tree_map = _find("torch.utils._pytree:tree_map")
tree_map_only = _find("torch.utils._pytree:tree_map_only")
disable_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes")
disable_autocast = _find("torch:_C._DisableAutocast")
disable_subclasses = _find("torch:_C.DisableTorchFunctionSubclass")
current_autograd_node = _find("torch:_C._current_autograd_node")
set_torchscript_optimization = _find("torch:_C._set_graph_executor_optimize")
pack_padded_sequence = _find("torch:_pack_padded_sequence")
# The public flag is locked once torch's own test tools are imported.
set_cudnn_allow_tf32 = _find("torch:_C._set_cudnn_allow_tf32")
_set_cudnn_enabled = _find("torch:_C._set_cudnn_enabled")
next_node_number = _find("torch:_C._autograd._get_sequence_nr")  # autograd numbers the nodes that each thread makes
# The base of `torch.autograd.Function`. Every call of a custom function passes through its `apply`.
FunctionBase = _find("torch.autograd.function:_SingleLevelFunction")
ConvolutionBase = _find("torch.nn.modules.conv:_ConvNd")

MODULE_CALL = getattr(_find("torch.nn:Module._call_impl"), "__code__", None)  # every module's call runs this code
ITEM = _find("torch:ops.aten._local_scalar_dense.default")  # the operator behind `Tensor.item`
TO_COPY = _find("torch:ops.aten._to_copy.default")
LOG_SOFTMAX = _find("torch:ops.aten._log_softmax.default")
SCALED_MM = _find("torch:ops.aten._scaled_mm.default")
UNSAFE_VIEW = _find("torch:ops.aten._unsafe_view.default")

_TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")
_HigherOrderOperator = _find("torch._ops:HigherOrderOperator")
_current_graph_task_id = _find("torch:_C._current_graph_task_id")

_dispatch_mode = _find("torch:_C._get_dispatch_mode")
_FAKE_MODE = _find("torch:_C._TorchDispatchModeKey.FAKE")

COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")
FUNCTIONAL_COLLECTIVES = "torch.distributed._functional_collectives"
# The custom functions of these modules move tensors between ranks, or in and out of a DTensor.
LAYOUT_MODULES = ("torch.distributed.tensor", FUNCTIONAL_COLLECTIVES)
SYNC_BATCH_NORM_MODULE = "torch.nn.modules._functions"
OPERATOR_MODULE = "torch._ops"
# A call passes through these modules on its way from the caller to a wrapper or a dispatch mode.
DISPATCHING_MODULES = (
    *(OPERATOR_MODULE, "torch._tensor", "torch._compile", "torch._dynamo", "torch.utils._contextlib"),
    *("torch.distributed.tensor._api", "torch.distributed.tensor._dispatch", FUNCTIONAL_COLLECTIVES),
)
# FSDP, activation checkpointing and torch.compile keep the module that they wrap under these attributes.
WRAPPED_MODULE_ATTRIBUTES = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
# GradScaler sets these on a fused optimizer, whose kernel then unscales and skips by itself.
FUSED_SCALER_ATTRIBUTES = ("grad_scale", "found_inf")


def check() -> None:
    """Raise BadInput if this release of torch lacks a name that the harness uses."""
    missing = list(_missing_at_import)
    scaler = torch.amp.GradScaler("cpu")
    with torch.enable_grad():  # older releases declare the name on each kind of node, and not on their base
        node = torch.ones((), requires_grad=True).clone().grad_fn
    owners: list[tuple[str, Any, tuple[str, ...]]] = [
        ("torch.Tensor", torch.Tensor, ("_backward_hooks", "_base", "_is_view", "_version")),
        ("torch.UntypedStorage", torch.UntypedStorage, ("_cdata",)),
        ("torch.ops.aten.add.Tensor", torch.ops.aten.add.Tensor, ("_schema",)),
        ("torch.ops.aten.add", torch.ops.aten.add, ("_qualified_op_name",)),
        ("torch.autograd.graph.Node", node, ("_sequence_nr",)),
        ("torch.nn.Module", nn.Module(), ("_apply", "_buffers", "_modules", "_parameters")),
        ("torch.autocast", torch.autocast("cpu", enabled=False), ("_enabled", "device", "fast_dtype")),
        ("torch.amp.GradScaler", scaler, ("_growth_tracker", "_per_optimizer_states", "_scale")),
        ("torch.optim.Optimizer", Optimizer, ("profile_hook_step",)),
    ]
    for label, owner, names in owners:
        missing += [f"{label}.{name}" for name in names if not hasattr(owner, name)]
    # These exist only during a step, so they are looked for in the code that sets them.
    used_by_step = inspect.unwrap(torch.amp.GradScaler.step).__code__.co_names
    missing += [f"torch.optim.Optimizer.{name}" for name in FUSED_SCALER_ATTRIBUTES if name not in used_by_step]
    if missing:
        raise _unsupported(missing)


def _unsupported(names: list[str]) -> BadInput:
    return BadInput(
        f"torch {torch.__version__} has no {', '.join(names)}, which halfcheck needs. "
        "Install an earlier release of torch, or a later one of halfcheck"
    )


# Dispatch and autograd


class DispatchMode(_TorchDispatchMode):  # type: ignore[misc, valid-type]
    """A context in which `__torch_dispatch__` is called for each operator that runs."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's guard costs seconds of imports. A script that compiles gets `never_compile` instead


def operator_schema(operator: Any) -> Any:
    return operator._schema


def qualified_name(operator: Any) -> str | None:
    """Return "library::name" for an operator, one of its overloads or a `custom_op`, and None for anything else."""
    packet = getattr(operator, "overloadpacket", operator)
    return getattr(packet, "_qualified_op_name", None) or getattr(operator, "_qualname", None)


def running_node_number() -> int:
    """Return the number of the node whose backward pass is running, or -1."""
    node = current_autograd_node()
    return -1 if node is None else node._sequence_nr()


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Switch cuDNN off. The public `cudnn.flags` would also read and set the flags for TF32."""
    was_enabled = torch.backends.cudnn.enabled
    _set_cudnn_enabled(False)
    try:
        yield
    finally:
        _set_cudnn_enabled(was_enabled)


def is_inferring_shapes() -> bool:
    """Tell whether operators are running on fake tensors, as they do when DTensor works out a result's layout."""
    return _dispatch_mode(_FAKE_MODE) is not None


def function_of(context: Any) -> Any:
    """Return the class of the custom function that has this `ctx`, or None for any other object."""
    return getattr(context, "_forward_cls", None)


def in_backward_pass() -> bool:
    return _current_graph_task_id() >= 0


def call_unwrapped(function_class: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a custom autograd function, past any `apply` that has been put on `FunctionBase`."""
    return super(FunctionBase, function_class).apply(*args, **kwargs)


def registered_backward(operator: Any) -> Callable[..., Any] | None:
    """Return the backward function of an operator that `torch.library.custom_op` has defined. It only names a line."""
    definitions = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    return getattr(definitions.get(operator_schema(operator).name), "_backward_fn", None)


def autocast_is_enabled(context: torch.autocast) -> bool:
    """Tell whether an autocast context will have any effect. Torch turns off one that the device cannot honour."""
    return context._enabled


# Tensors


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor of which this one is a view, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def base_if_whole(tensor: torch.Tensor) -> torch.Tensor:
    """Return the base of a view that has all of its elements in the same order, or else the tensor itself."""
    base = base_of(tensor)
    return base if base.numel() == tensor.numel() and base.is_contiguous() and tensor.is_contiguous() else tensor


def version_of(tensor: torch.Tensor) -> int:
    """Return a counter that each in-place operator on the tensor advances."""
    return tensor._version


def storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_dtensor(value: Any) -> bool:
    return hasattr(type(value), "placements")  # so that a script without DTensors need not import the class


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor] | None:
    """Return the tensors that a subclass wraps, such as codes and their scales, or None if it names none."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    names, _ = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}


def local_tensor(tensor: Any) -> torch.Tensor:
    """Return this rank's part of a DTensor, and any other tensor as it is."""
    if not is_dtensor(tensor):
        return tensor
    if not hasattr(tensor, "_local_tensor"):
        raise _unsupported(["torch.distributed.tensor.DTensor._local_tensor"])
    return tensor._local_tensor


def is_pending(value: Any) -> bool:
    """Tell whether a value is the wrapper around a functional collective's result, which waits when it is read."""
    return type(value).__name__ == "AsyncCollectiveTensor"


def unwrapped(value: Any) -> Any:
    """Return the plain tensor inside a DTensor or such a wrapper, without waiting for it."""
    value = local_tensor(value)
    return value.elem if is_pending(value) else value


# Modules


def is_initialized(module: nn.Module) -> bool:
    """Tell whether `nn.Module.__init__` has run on this module."""
    return "_modules" in vars(module)


def child_modules(module: nn.Module) -> Mapping[str, nn.Module | None]:
    return module._modules


def direct_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    return module._parameters


def direct_buffers(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def convert_tensors(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Replace each parameter and buffer by what `convert` makes of it, as `Module.to` does."""
    module._apply(convert)


# Optimizers and GradScaler


def wrap_every_step(decorate: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Put a decorator directly around `step` in each optimizer class that is instantiated from now on."""
    add_hooks = Optimizer.profile_hook_step
    Optimizer.profile_hook_step = staticmethod(lambda step: add_hooks(decorate(step)))  # type: ignore[method-assign,assignment]


def fused_loss_scale(optimizer: Optimizer) -> torch.Tensor | None:
    """Return the scale that a fused optimizer is to divide the gradients by in the present step, if any."""
    return getattr(optimizer, "grad_scale", None)


def fused_step_is_skipped(optimizer: Optimizer) -> bool:
    """Tell whether GradScaler has told a fused optimizer that the present step overflowed."""
    return bool(getattr(optimizer, "found_inf", None))


def has_unscaled(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> bool:
    """Tell whether a GradScaler has unscaled an optimizer's gradients since its last update."""
    return scaler._per_optimizer_states[id(optimizer)]["stage"].name == "UNSCALED"


def has_found_overflow(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> bool:
    """Tell whether a GradScaler has found an overflow in an optimizer's gradients since its last update."""
    return any(scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values())


def clean_steps(scaler_state: Mapping[str, Any]) -> int:
    """Return the number of steps since the scale last changed, from a GradScaler's `state_dict`."""
    return scaler_state["_growth_tracker"]


def set_clean_steps(scaler: torch.amp.GradScaler, count: int) -> None:
    if scaler._growth_tracker is not None:  # it is created when the first loss is scaled
        scaler._growth_tracker.fill_(count)


def scale_tensor(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    """Return the tensor that holds the scale. It is created when the first loss is scaled."""
    return scaler._scale


def set_scale(scaler: torch.amp.GradScaler, scale: float) -> None:
    """Give a GradScaler a new tensor for its scale, since autograd may have saved the old one."""
    assert scaler._scale is not None
    scaler._scale = torch.full_like(scaler._scale, scale)


@contextmanager
def other_scale(scaler: torch.amp.GradScaler, scale: float) -> Iterator[None]:
    """Have a GradScaler report this scale for the length of the context."""
    own = scaler._scale
    set_scale(scaler, scale)
    try:
        yield
    finally:
        scaler._scale = own


def overflow_flags(scaler: torch.amp.GradScaler) -> list[torch.Tensor]:
    """Return a flag for each check for overflow that a GradScaler has made since its last update."""
    return [flag for state in scaler._per_optimizer_states.values() for flag in state["found_inf_per_device"].values()]


def inner_schedulers(scheduler: Any) -> list[Any]:
    """Return the schedulers that a SequentialLR or a ChainedScheduler drives."""
    return getattr(scheduler, "_schedulers", [])


def set_inner_schedulers(scheduler: Any, inner: list[Any]) -> None:
    scheduler._schedulers = inner


# The compiler and the process groups, which torch loads on demand


def import_dynamo() -> None:
    importlib.import_module("torch._dynamo")


def dynamo_is_imported() -> bool:
    return "torch._dynamo" in sys.modules


def wrap_backend_call(wrapper: Callable[..., Any]) -> None:
    """Have Dynamo call `wrapper(backend, graph, example_inputs)` for each graph, in place of the backend."""
    owner = _find_now("torch._dynamo.output_graph:OutputGraph")
    original = _find_now("torch._dynamo.output_graph:OutputGraph.call_user_compiler")
    owner.call_user_compiler = lambda output, *args: wrapper(functools.partial(original, output), *args)


def never_compile(function: Callable[..., Any]) -> None:
    """Keep Dynamo from compiling calls of a function, or of any that shares its code, and all that they call."""
    skip = _find_now("torch._dynamo.types:FrameAction.SKIP")
    strategy = _find_now("torch._dynamo.types:FrameExecStrategy")(skip, skip)
    _find_now("torch._dynamo.eval_frame:set_code_exec_strategy")(function.__code__, strategy)


def break_graph() -> None:
    torch._dynamo.graph_break()


def run_frame_eagerly(reason: str) -> NoReturn:
    """From within a backend, have Dynamo give up on this function. Those that it calls are still compiled."""
    raise _find_now("torch._dynamo.exc:SkipFrame")(reason)


def drawing_like_eager_code() -> AbstractContextManager[Any]:
    return _find_now("torch._inductor.config").patch(fallback_random=True)


def is_higher_order(operator: Any) -> bool:
    return isinstance(operator, _HigherOrderOperator)


def import_inductor() -> None:
    importlib.import_module("torch._inductor.compile_fx")


def inductor_config() -> Any:
    """Return Inductor's settings, or None if nothing has imported them."""
    return sys.modules.get("torch._inductor.config")


def process_group(argument: Any) -> Any:
    """Return the process group that a collective's operator is given, boxed or by its name."""
    if isinstance(argument, str):
        return _find_now("torch.distributed.distributed_c10d:_resolve_process_group")(argument)
    return torch.distributed.ProcessGroup.unbox(argument) if isinstance(argument, torch.ScriptObject) else argument


def recorded_collectives() -> list[dict[str, Any]]:
    """Return the entries of torch's flight recorder. Which recorders exist depends on the release and the build."""
    entries = []
    for name in ("_dump_fr_trace", "_dump_nccl_trace"):
        if dump := getattr(torch._C._distributed_c10d, name, None):
            entries += pickle.loads(dump(includeStackTraces=False)).get("entries", [])
    return entries
