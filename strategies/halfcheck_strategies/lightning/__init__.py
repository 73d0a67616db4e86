"""Adapters and a watcher for Lightning's Trainer."""

from halfcheck_strategies.common.lazy import lazy_adapters

__getattr__ = lazy_adapters(__name__, ["Amp", "Manual", "Bf16True"])
