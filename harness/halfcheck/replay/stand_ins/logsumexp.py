"""Stands in for fused attention whose logsumexp is used, as ring attention does to merge its blocks.

Autograd gives that result no gradient, since the kernel's own backward pass needs none.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from halfcheck import torch_internals
from halfcheck.errors import NoReference
from halfcheck.replay import operators
from halfcheck.tape.functions import CustomFunction
from halfcheck.tape.schemas import name_of_operator
from halfcheck.tape.tape import Operator


class AttentionWithLogsumexp(torch.autograd.Function):
    """This class is only a key in the registry of operators."""


def can_replace(operator: Operator) -> bool:
    name = name_of_operator(operator.function)
    return name.startswith("_scaled_dot_product_") and "backward" not in name and len(operator.outputs) > 1


def in_place_of(operator: Operator) -> Operator:
    names = (argument.name for argument in torch_internals.operator_schema(operator.function).arguments)
    given = dict(zip(names, operator.args, strict=False)) | operator.kwargs
    if given.get("dropout_p"):
        raise NoReference(f"the logsumexp of {operator.function} is used, and its dropout cannot be repeated with that")
    assert operator.outputs[1]
    bias = given.get("attn_mask", given.get("attn_bias"))
    settings = (given.get("is_causal", False), given.get("scale"), torch.Size(operator.outputs[1].shape))
    args = (given["query"], given["key"], given["value"], bias, *settings)
    function = CustomFunction(AttentionWithLogsumexp, {})
    return replace(operator, function=function, args=args, kwargs={}, outputs=operator.outputs[:2], kept={})


def _attend(query: Any, key: Any, value: Any, bias: Any, is_causal: bool, scale: float | None, shape: Any) -> Any:
    group = query.shape[-3] // key.shape[-3]
    key, value = key.repeat_interleave(group, -3), value.repeat_interleave(group, -3)
    scores = query.float() @ key.float().mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if bias is not None:
        scores = scores + bias
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:]).triu(1).bool(), -torch.inf)
    sums = scores.logsumexp(-1)
    padded = F.pad(sums, (0, shape[2] - sums.shape[2]))  # some kernels round the length up
    return scores.softmax(-1).to(value.dtype) @ value, padded.reshape(shape)


operators.register_equivalent(AttentionWithLogsumexp, _attend, rounds_inside=True)
