"""The registry of what a replay knows about each operator: where it rounds, and what stands in for it.

An operator's key is its name, such as `aten::relu`, which its in-place form shares. That of a custom autograd function
is its class, or the dotted name of a class that may never be imported. An operator without an entry is replayed as it
is, and rounds once.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any

import torch

from halfcheck import torch_internals
from halfcheck.errors import BadInput
from halfcheck.replay.stand_ins import choices, draws, flash_attn, fused_attention, recurrent, variants
from halfcheck.tape import randomness
from halfcheck.tape.functions import CustomFunction
from halfcheck.tape.schemas import name_of_operator, schema_of
from halfcheck.tape.tape import Operator
from halfcheck.tensors.tf32 import CONVOLUTIONS, PRODUCTS, RECURRENT_LAYERS

StandIn = Callable[[Operator, dict[str, Any]], Any]


@dataclass(frozen=True)
class Traits:
    """What a replay knows about one operator."""

    rounds: bool = True
    rounds_gradient: bool = True
    adds: bool = False
    """It leaves an element of its first argument as it is where it adds nothing to it."""
    saturates: bool = False
    """It levels off at 1, which half holds exactly, and its derivative depends on that. It rounds on the true grid."""
    kinked: bool = False
    """It has a kink or a jump, across which a small error changes the gradient a lot."""
    accumulates: bool = False
    """It may sum many terms in half precision, so every noise sample runs it in its taped dtypes."""
    rounds_inside: bool = False
    """It keeps intermediate results in half, so one last sample runs it in its taped dtypes."""
    tf32_setting: str | None = None
    """The kind of operator whose setting lets it read fp32 operands as TF32."""
    operands: tuple[int, ...] = ()
    """The positions of those operands."""
    packed: tuple[int, ...] = ()
    """The positions of the arguments whose bits are no numbers of their dtype, and so must not be widened."""
    stand_in: StandIn | None = None
    pin: StandIn | None = None
    """A stand-in that keeps each element on its taped side of the kink."""
    equivalent: Callable[..., Any] | None = None
    """A stand-in from `register_stand_in`, which is called as the kernel is."""


_ENTRIES: list[tuple[str | type, dict[str, Any]]] = []  # each key or pattern with its traits; a later entry wins


def register_stand_in(kernel: Any, stand_in: Callable[..., Any]) -> None:
    """Have replays call `stand_in` in place of a kernel, whose forward and backward pass are then held against it.

        halfcheck.register_stand_in(FusedSwiglu, lambda gate, up: F.silu(gate) * up)

    Args:
        kernel: A `torch.library` operator or a subclass of `torch.autograd.Function`. Its name does too, in the form
            "library::operator" or "package.module.Class".
        stand_in: A function with the arguments and results of the operator or of `apply`, in torch's differentiable
            operators. It must work in fp32 and in the kernel's own dtypes.

    Raises:
        BadInput: An argument is none of these.
    """
    if not callable(stand_in):
        raise BadInput(f"a stand-in must be a function, and {stand_in!r} is not")
    _ENTRIES.append((_key_of(kernel), {"equivalent": stand_in, "rounds_inside": True}))
    _traits.cache_clear()


def register_equivalent(kind: type, equivalent: Callable[..., Any], **traits: Any) -> None:
    """Register a smooth function of halfcheck's own, which goes on a tape under the name of this class."""
    _ENTRIES.append((kind, {"equivalent": equivalent, "kinked": False, **traits}))
    _traits.cache_clear()


def traits_of(function: Any) -> Traits:
    return _traits(function.kind if isinstance(function, CustomFunction) else function)


def is_kinked(function: Any, pinned: bool) -> bool:
    traits = traits_of(function)
    return traits.kinked and not (pinned and traits.pin)


def is_opaque(function: Any) -> bool:
    """Tell whether a replay has to call a kernel that is not torch's own, for want of a stand-in."""
    is_foreign = isinstance(function, CustomFunction) or function.namespace not in ("aten", "prims")
    return is_foreign and not traits_of(function).equivalent


def run(operator: Operator, args: list[Any], kwargs: dict[str, Any], pinned: bool) -> Any:
    """Run a taped operator on new arguments, with the draws and choices that it made when it was taped.

    If `pinned`, each element of a ReLU, a max-pool or a quantiser also stays on the side where it was.
    """
    function, traits = operator.function, traits_of(operator.function)
    if isinstance(function, CustomFunction):
        if not traits.equivalent:
            return function.call(args, kwargs, pinned)
        with randomness.restored(function.random_state):
            return traits.equivalent(*args, **kwargs)
    with randomness.restored(operator.random_state) if operator.random_state else nullcontext():
        if traits.equivalent:
            return traits.equivalent(*args, **kwargs)
        if stand_in := traits.stand_in or (traits.pin if pinned else None):
            names = (argument.name for argument in torch_internals.operator_schema(function).arguments)
            return stand_in(operator, dict(zip(names, args, strict=False)) | kwargs)
        return function(*args, **kwargs)


def _key_of(kernel: Any) -> str | type:
    if isinstance(kernel, type) and issubclass(kernel, torch.autograd.Function):
        return kernel
    if isinstance(kernel, str) and ("::" in kernel or "." in kernel):
        return kernel
    if name := torch_internals.qualified_name(kernel):
        return name
    raise BadInput(f"{kernel!r} is neither a torch.library operator nor a subclass of torch.autograd.Function")


@cache
def _traits(kernel: Any) -> Traits:
    if isinstance(kernel, type):
        name, traits = f"{kernel.__module__}.{kernel.__qualname__}", Traits(kinked=True)
    elif kernel.namespace == "aten":
        name, traits = f"aten::{name_of_operator(kernel)}", _from_schema(kernel)
    else:
        name, traits = f"{kernel.namespace}::{kernel.overloadpacket.__name__}", replace(_from_schema(kernel), pin=None)
    for key, changes in _ENTRIES:
        if key is kernel or (isinstance(key, str) and fnmatchcase(name, key)):
            traits = replace(traits, **changes)
    return traits


def _from_schema(operator: Any) -> Traits:
    """Return the traits that an operator's schema and tags imply."""
    schema, taped = torch_internals.operator_schema(operator), schema_of(operator)
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    returns_indices = [result.name for result in schema.returns] == ["values", "indices"]
    stand_in: StandIn | None = None
    if returns_indices and any(argument.name == "dim" for argument in schema.arguments):
        stand_in = choices.chosen
    elif operator in (torch.ops.aten.view.default, torch_internals.UNSAFE_VIEW):
        stand_in = variants.reshaped
    elif taped.draws:
        stand_in = draws.drawn
    pin = choices.rectified if taped.rectifies else choices.jumped if taped.jumps else None
    return Traits(rounds=not is_view, rounds_gradient=not is_view, stand_in=stand_in, pin=pin)


def _aten(*names: str, **traits: Any) -> None:
    """Give these traits to some of torch's operators. A name may be a shell pattern."""
    _ENTRIES.extend((f"aten::{name}", traits) for name in names)


# Like views, these only move or select values, and pass gradients back the same way.
_aten(
    *("_to_copy", "_unsafe_view", "abs", "cat", "clamp", "clamp_max", "clamp_min", "clone", "constant_pad_nd"),
    *("copy", "fill", "flip", "masked_fill", "neg", "relu", "roll", "sort", "stack", "topk", "tril", "triu"),
    *("as_strided_scatter", "new_zeros"),
    *("scatter", "unsafe_split", "unsafe_split_with_sizes", "where", "zero"),
    rounds=False,
    rounds_gradient=False,
)
# These move values too, but may move one to several places, so their backward pass adds.
_aten("embedding", "expand", "gather", "index", "index_select", "repeat", "unfold", rounds=False, rounds_gradient=True)
_aten("add", "sub", "index_add", "index_copy", "index_put", "scatter_add", adds=True)
_aten("tanh", "sigmoid", "erf", "_softmax", "_safe_softmax", saturates=True)
_aten(
    *("relu*", "leaky_relu*", "rrelu*", "_prelu*", "elu*", "threshold*", "hard*", "clamp*", "abs*", "sign*", "sgn*"),
    *("floor*", "ceil*", "round*", "trunc*", "frac*", "remainder*", "fmod*", "grid_sampler*", "_cdist*"),
    *("max*", "min*", "amax*", "amin*", "adaptive_max*", "l1_loss*", "median*", "multi_margin*"),
    kinked=True,
)
_aten("max_pool[23]d", "max_pool[23]d_with_indices", "adaptive_max_pool[23]d", pin=choices.pooled)
_aten(
    *("embedding*", "_embedding_bag*", "gather*", "index", "index_add*", "index_put*", "index_select*", "scatter_add*"),
    *("convolution*", "native_layer_norm*", "native_group_norm*", "upsample*", "_upsample*", "grid_sampler*"),
    *("col2im*", "im2col*"),
    accumulates=True,
)
_aten("*backward", "*renorm", accumulates=False)
# Unless its tensors share one layout, BatchNorm rounds the mean of its gradient, which shifts a whole channel alike.
_aten("native_batch_norm", "cudnn_batch_norm", rounds_inside=True)

_aten("embedding", "_embedding_bag", stand_in=variants.with_dense_gradient)
_aten("_softmax", "_log_softmax", stand_in=variants.without_widening)
_aten("native_dropout", stand_in=draws.dropout)
_aten("rrelu_with_noise", stand_in=draws.random_slopes)
# The hidden state is rounded at every position.
_aten("_cudnn_rnn", stand_in=recurrent.unrolled, accumulates=True, tf32_setting=RECURRENT_LAYERS)

# Fused attention keeps the gradient of its scores in half, where it can underflow.
_aten("_scaled_dot_product_*_attention", "_scaled_dot_product_*_for_cpu", "_*_attention_forward", rounds_inside=True)
_aten(
    *("_scaled_dot_product_*_attention", "_scaled_dot_product_*_overrideable", "_scaled_dot_product_*_for_mps"),
    "_cudnn_attention_forward",
    stand_in=fused_attention.scaled_dot_product,
)
_aten("_flash_attention_forward", stand_in=fused_attention.flash)
_aten("_efficient_attention_forward", stand_in=fused_attention.efficient)
for _name in flash_attn.FUNCTIONS:
    register_stand_in(f"{flash_attn.MODULE}.{_name}", partial(flash_attn.attention, _name))
_ENTRIES.append((f"{flash_attn.MODULE}.*", {"kinked": False}))

_aten("mm", "bmm", "_grouped_mm", tf32_setting=PRODUCTS, operands=(0, 1))
_aten("addmm", "addbmm", "baddbmm", "_addmm_activation", tf32_setting=PRODUCTS, operands=(1, 2))
_aten("convolution", "_convolution", "cudnn_convolution*", tf32_setting=CONVOLUTIONS, operands=(0, 1))
_aten("convolution_backward", tf32_setting=CONVOLUTIONS, operands=(0, 1, 2))

# For FSDP's sake, bitsandbytes can keep its 4-bit weights in a tensor of bf16.
_ENTRIES.append(("bitsandbytes.autograd._functions.MatMul4Bit", {"packed": (1,)}))
