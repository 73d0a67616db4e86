"""What the replay has to know about torch's operators: which of them round, and which need a stand-in."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F

from halfcheck import torch_internals
from halfcheck.errors import NoReference
from halfcheck.tape import randomness
from halfcheck.tape.functions import CustomFunction
from halfcheck.tape.schemas import schema_of
from halfcheck.tape.tape import Operator, flat

# Like views, these only move or select values, and pass gradients back the same way.
MOVES = {
    *("_to_copy", "_unsafe_view", "abs", "cat", "clamp", "clamp_max", "clamp_min", "clone", "constant_pad_nd"),
    *("copy", "fill", "flip", "masked_fill", "neg", "relu", "roll", "sort", "stack", "topk", "tril", "triu"),
    *("scatter", "unsafe_split", "unsafe_split_with_sizes", "where", "zero"),
}
# These move values too, but may move one to several places, so their backward pass adds.
SPREADS = {"embedding", "expand", "gather", "index", "index_select", "repeat", "unfold"}
# These leave an element of their first argument as it is where they add nothing to it.
ADDS = {"add", "sub", "index_add", "index_copy", "index_put", "scatter_add"}
# Some kernels of these sum many terms in half precision, forwards or backwards. Each is the beginning of a name.
ACCUMULATING = (
    *("embedding", "_embedding_bag", "gather", "index_add", "index_put", "index_select", "scatter_add", "convolution"),
    *("native_layer_norm", "native_group_norm", "upsample", "_upsample", "grid_sampler", "col2im", "im2col"),
)
# These keep intermediate results in half. The gradient of attention's scores can underflow there. Unless its tensors
# share one layout, BatchNorm rounds the mean of its gradient, which shifts all elements of a channel alike.
ROUNDING_INSIDE = {"_scaled_dot_product_flash_attention_for_cpu", "native_batch_norm"}
# These level off at 1, which half holds exactly, and their derivatives depend on that. So they round on
# the true grid; their inputs already differ from sample to sample.
SATURATING = {"tanh", "sigmoid", "erf", "_softmax", "_safe_softmax"}
# A name that begins with one of these has a kink or a jump, across which a small error changes the gradient a lot.
KINKS = (
    *("relu", "leaky_relu", "rrelu", "_prelu", "elu", "threshold", "hard", "clamp", "abs", "sign", "sgn"),
    *("floor", "ceil", "round", "trunc", "frac", "remainder", "fmod", "grid_sampler", "_cdist"),
    *("max", "min", "amax", "amin", "adaptive_max", "l1_loss", "median", "multi_margin"),
)


@dataclass(frozen=True)
class Traits:
    rounds: bool = True
    rounds_gradient: bool = True
    adds: bool = False
    saturates: bool = False
    kinked: bool = False
    accumulates: bool = False
    rounds_inside: bool = False


def traits_of(function: Any) -> Traits:
    return Traits(kinked=True) if isinstance(function, CustomFunction) else _traits(function)


@cache
def _traits(function: Any) -> Traits:
    name = _name(function)
    moves = function.is_view or name in MOVES or torch.Tag.inplace_view in function.tags
    return Traits(
        rounds=not moves and name not in SPREADS,
        rounds_gradient=not moves or name in SPREADS,
        adds=name in ADDS,
        saturates=name in SATURATING,
        kinked=name.startswith(KINKS),
        accumulates=(name == "index" or name.startswith(ACCUMULATING)) and not name.endswith(("backward", "renorm")),
        rounds_inside=name in ROUNDING_INSIDE,
    )


def is_kinked(function: Any, pinned: bool) -> bool:
    return traits_of(function).kinked and not (pinned and not isinstance(function, CustomFunction) and _pin(function))


def run(operator: Operator, args: list[Any], kwargs: dict[str, Any], pinned: bool) -> Any:
    """Run a taped operator on new arguments, with the draws and choices that it made when it was taped.

    If `pinned`, each element of a ReLU, a max-pool or a quantiser also stays on the side where it was.
    """
    function = operator.function
    if isinstance(function, CustomFunction):
        return function.call(args, kwargs, pinned)
    if stand_in := _stand_in(function) or (pinned and _pin(function)):
        names = (argument.name for argument in torch_internals.operator_schema(function).arguments)
        return stand_in(operator, dict(zip(names, args, strict=False)) | kwargs)
    return function(*args, **kwargs)


def _name(function: Any) -> str:
    return function.overloadpacket.__name__.removesuffix("_")


@cache
def _stand_in(function: Any) -> Callable[[Operator, dict[str, Any]], Any] | None:
    name, results = _name(function), [result.name for result in torch_internals.operator_schema(function).returns]
    if results == ["values", "indices"] and any(
        each.name == "dim" for each in torch_internals.operator_schema(function).arguments
    ):
        return _chosen
    if name.startswith("_scaled_dot_product") and not name.endswith(("_for_cpu", "_backward")):
        return attention
    if name in ("view", "_unsafe_view") and torch_internals.overload_name(function) == "default":
        return lambda _, given: given["self"].reshape(given["size"])  # fp32 kernels may lay their results out anew
    if name in ("embedding", "_embedding_bag"):  # views and hooks cannot take a sparse gradient
        return lambda operator, given: operator.function(**given | {"sparse": False})
    if name == "native_dropout":
        return _dropout
    if name == "rrelu_with_noise":
        return _random_slopes
    return _drawn if schema_of(function).draws else None


@cache
def _pin(function: Any) -> Callable[[Operator, dict[str, Any]], Any] | None:
    if schema_of(function).rectifies:
        return _rectified
    if schema_of(function).jumps:
        return _jumped
    return _pooled if re.fullmatch(r"(adaptive_)?max_pool[23]d(_with_indices)?", _name(function)) else None


def _rectified(operator: Operator, given: dict[str, Any]) -> Any:
    leaky = "leaky" in _name(operator.function)
    slopes = torch.where(operator.kept[0], 1.0, given.get("negative_slope", 0.01) if leaky else 0.0)
    result = given["self"].mul_(slopes) if operator.written else given["self"] * slopes
    if not leaky:
        result.data.abs_()  # what follows may rely on its sign, as a root does
    return result


def _jumped(operator: Operator, given: dict[str, Any]) -> Any:
    result = operator.function(**given)
    result.data.copy_(operator.kept[0])
    return result


def _pooled(operator: Operator, given: dict[str, Any]) -> Any:
    indices, start = operator.kept[1], -2 if "2d" in _name(operator.function) else -3
    return given["self"].flatten(start).gather(-1, indices.flatten(start)).view(indices.shape), indices


def _chosen(operator: Operator, given: dict[str, Any]) -> Any:
    """Stand in for top-k, sort and their like, by taking the elements that the taped pass chose."""
    x, indices = given["self"], operator.kept[1]
    default = next(
        each.default_value
        for each in torch_internals.operator_schema(operator.function).arguments
        if each.name == "dim"
    )
    dim = given.get("dim", default)
    if indices.dim() == x.dim():
        return x.gather(dim, indices), indices
    return x.gather(dim, indices.unsqueeze(dim)).squeeze(dim), indices


def attention(operator: Operator, given: dict[str, Any]) -> Any:
    """Stand in for the fused attention kernels of GPUs, most of which have no fp32 form."""
    if given.get("dropout_p"):
        raise NoReference(f"{operator.function} draws its dropout mask inside the kernel; set that dropout to 0")
    query, key, value = given["query"], given["key"], given["value"]
    mask, causal = given.get("attn_bias", given.get("attn_mask")), given.get("is_causal", False)
    grouped = key.shape[-3] != query.shape[-3]
    return F.scaled_dot_product_attention(
        query, key, value, mask, 0.0, causal, scale=given.get("scale"), enable_gqa=grouped
    )


def _dropout(operator: Operator, given: dict[str, Any]) -> Any:
    scale = 1.0 if given["train"] is False else 0.0 if given["p"] == 1 else 1 / (1 - given["p"])
    return given["input"] * operator.kept[1] * scale, operator.kept[1]


def _random_slopes(operator: Operator, given: dict[str, Any]) -> Any:
    if not given.get("training"):
        return operator.function(**given)
    return (
        given["self"].mul_(operator.kept[0])
        if operator.function.__name__.endswith("_.default")
        else given["self"] * operator.kept[0]
    )


def _drawn(operator: Operator, given: dict[str, Any]) -> Any:
    """Run a random operator for the sake of its derivative, and put the taped draws in its result."""
    if "generator" in given:  # the global one may be in use by another thread of a script
        device = next(x.device for x in given.values() if torch.is_tensor(x))
        result = operator.function(**given | {"generator": torch.Generator(device)})
    else:
        with randomness.restored({randomness.TORCH: randomness.snapshot()[randomness.TORCH]}):
            result = operator.function(**given)
    for position, output in enumerate(flat([result])):
        output.data.copy_(operator.kept[position])
    return result
