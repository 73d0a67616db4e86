"""Adapters and watchers for Hugging Face's Trainer."""

from halfcheck_strategies.common.lazy import lazy_adapters

__getattr__ = lazy_adapters(__name__, ["Ddp", "Fsdp2"])
