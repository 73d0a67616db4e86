"""Adapters and a watcher for DeepSpeed."""

from halfcheck_strategies.common.lazy import lazy_adapters

__getattr__ = lazy_adapters(
    __name__,
    [
        "DeepSpeed",
        "zero0",
        "zero1",
        "zero1_fp32_accum",
        "zero2",
        "zero3",
        "zero2_offload",
        "zero3_offload",
        "autocast",
        "autocast_zero0",
        "autocast_zero1",
        "autocast_zero3",
    ],
)
