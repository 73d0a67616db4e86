"""Adapters for PyTorch alone, under DDP. `halfcheck run` follows it without a watcher."""

from halfcheck_strategies.common.lazy import lazy_adapters

__getattr__ = lazy_adapters(__name__, ["Fp32", "NativeAmp", "PureBf16"])
