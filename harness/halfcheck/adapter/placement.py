"""Runs a workload on a GPU as it ran on the CPU: with all of its tensors there, and with fp32 that is fp32."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


class FollowTheModel(TorchFunctionMode):
    """Moves a tensor that `model.to` cannot reach, such as a loss's class weights, when it first meets a GPU's.

    Some arguments have to stay on the CPU, so only a call that fails for its devices has its tensors moved.
    """

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return function(*args, **kwargs or {})
        except RuntimeError:
            tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
            if len({tensor.device for tensor in tensors}) < 2:
                raise
        for tensor in tensors:
            if tensor.device != (own := torch.device("cuda", torch.cuda.current_device())):
                tensor.data = tensor.data.to(own)
        return function(*args, **kwargs or {})


def use_true_fp32() -> None:
    """Undo a workload's request for TF32, or for bf16 in place of fp32, whose rounding no budget has."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
