"""This stand-in reads the arguments of the autograd functions in flash-attn 2, which refuse fp32."""

import inspect
import sys
from typing import Any

import torch

from halfcheck.errors import NoReference
from halfcheck.replay.stand_ins.attention import AttentionCall

MODULE = "flash_attn.flash_attn_interface"
FUNCTIONS = [f"FlashAttn{batch}{packing}Func" for batch in ("", "Varlen") for packing in ("", "KVPacked", "QKVPacked")]
PACKED_DIM = -3


def attention(name: str, *args: Any) -> torch.Tensor:
    """Stand in for the function of this name. Its arguments are read by name, since releases have added some."""
    function = getattr(sys.modules[MODULE], name)
    given = dict(zip(list(inspect.signature(function.forward).parameters)[1:], args, strict=False))
    if given.get("block_table") is not None:
        raise NoReference(f"{name} is given a block_table, for which halfcheck has no stand-in")
    starts = [given.get(f"cu_seqlens_{side}", given.get("cu_seqlens")) for side in "qk"]
    settings = AttentionCall(
        starts=None if starts[0] is None or starts[1] is None else (starts[0], starts[1]),
        scale=given["softmax_scale"],
        is_causal=given["causal"],
        bottom_right=True,
        window=given.get("window_size", (None, None)),
        softcap=given.get("softcap", 0.0),
        alibi_slopes=given.get("alibi_slopes"),
        dropout=given["dropout_p"],
    )

    def kernel(*probes: torch.Tensor) -> torch.Tensor:
        query, key, value = (x.half() for x in probes)
        changed = {"q": query, "k": key, "v": value, "return_softmax": False}
        if "kv" in given:
            changed["kv"] = torch.stack([key, value], PACKED_DIM)
        if "qkv" in given:
            changed["qkv"] = torch.stack([query, key, value], PACKED_DIM)
        if settings.alibi_slopes is not None:
            changed["alibi_slopes"] = torch.zeros_like(settings.alibi_slopes)
        return function.apply(*(changed.get(argument, x) for argument, x in given.items()))

    query, key, value = _unpacked(given)
    return settings(query, key, value, kernel)


def _unpacked(given: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    if "qkv" in given:
        return given["qkv"].unbind(PACKED_DIM)
    if "kv" in given:
        return given["q"], *given["kv"].unbind(PACKED_DIM)
    return given["q"], given["k"], given["v"]
