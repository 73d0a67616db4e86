"""Adapters and a watcher for Lightning Fabric."""

from halfcheck_strategies.common.lazy import lazy_adapters

__getattr__ = lazy_adapters(__name__, ["Amp"])
