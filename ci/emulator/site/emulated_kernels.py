"""Helps to write CUDA's own operators in Python. Their schemas, derivatives and autocast rules remain torch's."""

import os
import warnings

import torch

aten = torch.ops.aten
HALF = (torch.float16, torch.bfloat16)
library = torch.library.Library("aten", "IMPL")


def register(kernels, keys=("CUDA",)):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is replaced
        for name, kernel in kernels.items():
            for key in keys:
                library.impl(name, kernel, key)


def register_choices(choices):
    """Replace operators that only choose a kernel. They run above autograd, which then sees the chosen one."""
    register(choices, ("AutogradCUDA", "CUDA"))


def torchs_choice(operator, *args):
    """Run such an operator as this build of torch would, which has neither cuDNN nor fused attention."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)


def to_host(*tensors):
    """Return copies on the CPU. A blocking copy would count as a wait for the device."""
    return [None if x is None else x.to("cpu", non_blocking=True) for x in tensors]


def to_device(like, *tensors):
    return tuple(None if x is None else x.to(like.device) for x in tensors)


def uses_tf32(setting):
    return setting.fp32_precision == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
