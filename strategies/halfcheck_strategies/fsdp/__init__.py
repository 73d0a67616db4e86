"""Adapters and a watcher for PyTorch's two FSDPs."""

from halfcheck_strategies.common.lazy import lazy_adapters

__getattr__ = lazy_adapters(__name__, ["Fsdp", "Fsdp1", "Fsdp2"])
