"""Adapters and a watcher for Hugging Face Accelerate."""

from halfcheck_strategies.common.lazy import lazy_adapters

__getattr__ = lazy_adapters(__name__, ["Accelerate", "Fsdp2"])
