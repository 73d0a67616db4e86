"""Replaces torch's functions with ones that cast their inputs, for the rest of the process, as Apex's O1 did."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
PRODUCTS = "addmm addmv addr addbmm baddbmm bmm matmul mm mv"
POINTWISE = "acos asin cosh erfinv exp expm1 log log10 log2 pow reciprocal rsqrt sinh tan"
REDUCTIONS = "cumprod cumsum mean norm prod std sum var"
LOSSES = "binary_cross_entropy_with_logits cross_entropy kl_div l1_loss mse_loss nll_loss smooth_l1_loss"
TO_HALF = {
    F: f"linear prelu scaled_dot_product_attention {CONVOLUTIONS}",
    torch: f"{PRODUCTS} {CONVOLUTIONS}",
    torch.Tensor: f"__matmul__ {PRODUCTS}",
}
TO_FP32 = {
    F: f"softmax log_softmax softplus gelu layer_norm group_norm normalize cosine_similarity {LOSSES}",
    torch: f"{POINTWISE} {REDUCTIONS}",
    torch.Tensor: f"{POINTWISE} {REDUCTIONS}",
}

_active = False


def install(half: torch.dtype) -> None:
    global _active
    _active = True
    for table, dtype in ((TO_HALF, half), (TO_FP32, torch.float32)):
        for owner, names in table.items():
            for name in names.split():
                setattr(owner, name, _casting(getattr(owner, name), dtype))


@contextmanager
def suspended() -> Iterator[None]:
    global _active
    _active = False
    try:
        yield
    finally:
        _active = True


def _casting(function: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    @functools.wraps(function)
    def cast_then_call(*args: Any, **kwargs: Any) -> Any:
        if _active:
            args, kwargs = tree_map_only(
                torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs)
            )
        return function(*args, **kwargs)

    return cast_then_call
