"""Runs a workload on a GPU as it ran on the CPU: with all of its tensors there, and with fp32 that is fp32."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from halfcheck.tape import randomness
from halfcheck.tensors import tf32
from halfcheck.torch_internals import is_view, pack_padded_sequence, tree_leaves, without_cudnn

NEED_THE_HOST = (torch.Tensor.numpy, torch.Tensor.__array__)


@contextmanager
def on_the_gpu() -> Iterator[None]:
    """Make new tensors on this process's GPU, and move there those that `model.to` cannot reach."""
    gpu = torch.device("cuda", torch.cuda.current_device())
    with gpu, _MoveToGpu(gpu):
        yield


class _MoveToGpu(TorchFunctionMode):
    """Moves a tensor, such as a loss's class weights, when a call fails because it is not on the GPU."""

    def __init__(self, gpu: torch.device) -> None:
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _back_on_the_host(function, args, kwargs or {})
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            strays = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.device != self._gpu]
            # To move one of these would cut it off from its graph, or from the tensor that it writes into.
            writes = getattr(function, "__name__", "").endswith("_")
            bound = any(x.grad_fn or (writes and x is args[0] and is_view(x)) for x in strays)
            if bound or not strays or "device" not in str(error):
                raise
        for tensor in strays:
            tensor.data = tensor.data.to(self._gpu)
        return function(*args, **kwargs)


def _back_on_the_host(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the arguments, with those on the CPU that this function takes only there."""
    if function in NEED_THE_HOST:
        return (args[0].cpu(), *args[1:]), kwargs
    if function is pack_padded_sequence:
        return (args[0], args[1].cpu(), *args[2:]), kwargs
    if kwargs.get("generator") and not any(map(torch.is_tensor, args)):  # a factory, such as torch.randn
        return args, {"device": kwargs["generator"].device} | kwargs
    return args, kwargs


def keep_dropout_out_of_cudnn(model: nn.Module) -> None:
    """Run recurrent layers with dropout in torch's own operators, so that a tape can hold the ranks' masks."""
    for layer in filter(randomness.drops_inside, model.modules()):
        layer.forward = partial(_forward_without_cudnn, layer)


def _forward_without_cudnn(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with without_cudnn():
        return type(layer).forward(layer, *args, **kwargs)


def use_true_fp32() -> None:
    """Undo a workload's request for TF32, or for bf16 in place of fp32, so that the stack is held to fp32 itself."""
    tf32.turn_off()
