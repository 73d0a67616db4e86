"""Supplies cuDNN's convolution and batch norm, and the softmax and the product that read half and write fp32."""

from functools import partial

import torch
from emulated_kernels import aten, register, register_choices, to_device, to_host, torchs_choice, uses_tf32

DROPPED_BITS = 13  # of fp32's mantissa, in TF32


def operands(*tensors):
    """Return what a convolution reads. It rounds to the nearest TF32 number, whereas the matrix products truncate."""
    tensors = to_host(*tensors)
    if tensors[0].dtype != torch.float32 or not (torch.backends.cudnn.enabled and uses_tf32(torch.backends.cudnn.conv)):
        return tensors
    half_step = 1 << DROPPED_BITS - 1
    return [((x.view(torch.int32) + half_step) >> DROPPED_BITS << DROPPED_BITS).view(torch.float32) for x in tensors]


def convolution(x, weight, bias, *settings):
    for other in filter(torch.is_tensor, (weight, bias)):
        if other.device != x.device:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {x.device}, {other.device}")
    return aten.convolution(*operands(x, weight), *to_host(bias), *settings).to(x.device)


def convolution_backward(gradient, x, weight, *settings):
    return to_device(x, *aten.convolution_backward(*operands(gradient, x, weight), *settings))


def choose_batch_norm(x, weight, bias, mean, variance, training, momentum, eps, cudnn_enabled):
    has_fp32_weights = weight is not None and bias is not None and weight.dtype == torch.float32
    if not (cudnn_enabled and has_fp32_weights and x.dtype in (torch.float16, torch.float32) and x.dim() >= 3):
        return torchs_choice(aten.batch_norm.default, x, weight, bias, mean, variance, training, momentum, eps, False)
    dense = x if is_dense(x) else x.contiguous()
    return aten.cudnn_batch_norm(dense, weight, bias, mean, variance, training, momentum, eps)[0]


def is_dense(x):
    return x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)


def batch_norm(x, *rest):
    if not is_dense(x):
        raise RuntimeError("cudnn_batch_norm: expected a contiguous input")
    result, mean, inverse_deviation = aten.native_batch_norm(x.float(), *rest)
    return result.to(x.dtype), mean, inverse_deviation, x.new_empty(0, dtype=torch.uint8)


def batch_norm_backward(x, gradient, *rest):
    *saved, eps, _ = rest
    of_x, of_weight, of_bias = aten.native_batch_norm_backward(
        gradient.float(), x.float(), *saved, True, eps, [True] * 3
    )
    return of_x.to(x.dtype), of_weight, of_bias


def softmax(operator, x, dim, half_to_float):
    if half_to_float and x.dtype != torch.float16:
        raise RuntimeError("conversion is supported for Half type only")
    return operator(*to_host(x.float() if half_to_float else x), dim, False).to(x.device)


def softmax_backward(operator, gradient, result, dim, input_dtype):
    return operator(*to_host(gradient, result), dim, gradient.dtype).to(gradient.device, input_dtype)


def widening_addmm(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    if left.dtype != right.dtype or out_dtype not in (left.dtype, torch.float32):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    with torch.autocast("cuda", enabled=False):
        return out.copy_(torch.addmm(total.float(), left.float(), right.float(), beta=beta, alpha=alpha))


def install():
    register_choices({"batch_norm": choose_batch_norm})
    register(
        {
            "addmm.dtype_out": widening_addmm,
            "convolution": convolution,
            "convolution_backward": convolution_backward,
            "cudnn_batch_norm": batch_norm,
            "cudnn_batch_norm_backward": batch_norm_backward,
            "_softmax": partial(softmax, aten._softmax),
            "_log_softmax": partial(softmax, aten._log_softmax),
            "_softmax_backward_data": partial(softmax_backward, aten._softmax_backward_data),
            "_log_softmax_backward_data": partial(softmax_backward, aten._log_softmax_backward_data),
        }
    )
