"""These stand-ins read the arguments of torch's fused attention operators for GPUs, most of which refuse fp32."""

from typing import Any

import torch

from halfcheck.errors import NoReference
from halfcheck.replay.stand_ins.attention import AttentionCall
from halfcheck.tape.schemas import name_of_operator
from halfcheck.tape.tape import Operator

BIASES = ("attn_bias", "attn_mask", "bias")
BIAS_ALIGNMENT = 16  # of the rows, which the memory-efficient kernel insists on
CACHE_ARGUMENTS = ("seqused_k", "seqlen_k", "block_table")
BOTTOM_RIGHT = 2  # the memory-efficient kernel's `custom_mask_type`; 1 is causal from the top left


def scaled_dot_product(operator: Operator, given: dict[str, Any]) -> Any:
    """Stand in for the operators behind `F.scaled_dot_product_attention`, and for cuDNN's below those."""
    is_flash = "flash" in name_of_operator(operator.function)
    return _run(operator, given, heads_first=True, is_causal=given.get("is_causal", False), bottom_right=is_flash)


def flash(operator: Operator, given: dict[str, Any]) -> Any:
    window = given.get("window_size_left"), given.get("window_size_right")
    slopes = given.get("alibi_slopes")
    return _run(operator, given, is_causal=given["is_causal"], bottom_right=True, window=window, alibi_slopes=slopes)


def efficient(operator: Operator, given: dict[str, Any]) -> Any:
    mask_type = given["custom_mask_type"]
    window = (given.get("window_size") or 0) - 1, None  # it counts the query's own position
    return _run(operator, given, is_causal=bool(mask_type), bottom_right=mask_type == BOTTOM_RIGHT, window=window)


def _run(operator: Operator, given: dict[str, Any], **settings: Any) -> torch.Tensor:
    if cached := [name for name in CACHE_ARGUMENTS if given.get(name) is not None]:
        raise NoReference(f"{operator.function} is given {cached[0]}, for which halfcheck has no stand-in")
    starts = [given.get(f"cum_seq_{side}", given.get(f"cu_seqlens_{side}")) for side in "qk"]
    attention = AttentionCall(
        starts=None if starts[0] is None or starts[1] is None else (starts[0], starts[1]),
        scale=given.get("scale"),
        bias=next((given[name] for name in BIASES if name in given), None),
        dropout=given.get("dropout_p", 0.0),
        **settings,
    )
    tensors = [given["query"], given["key"], given["value"]]
    has_batch_of_one = attention.starts is not None and tensors[0].dim() == 4

    def kernel(*probes: torch.Tensor) -> torch.Tensor:
        output = (operator.original or operator).outputs[0]
        assert output
        dtype = output.dtype
        narrow = [(x[None] if has_batch_of_one else x).to(dtype) for x in probes]
        changed = dict(zip(("query", "key", "value"), narrow, strict=True))
        changed |= {name: _aligned_zeros(given[name], dtype) for name in BIASES if given.get(name) is not None}
        if attention.alibi_slopes is not None:
            changed["alibi_slopes"] = torch.zeros_like(attention.alibi_slopes)
        result = operator.function(**given | changed)[0]
        return result[0] if has_batch_of_one else result

    if has_batch_of_one:
        return attention(tensors[0][0], tensors[1][0], tensors[2][0], kernel)[None]
    return attention(tensors[0], tensors[1], tensors[2], kernel)


def _aligned_zeros(bias: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    *rows, length = bias.shape
    return bias.new_zeros((*rows, length + -length % BIAS_ALIGNMENT), dtype=dtype)[..., :length]
