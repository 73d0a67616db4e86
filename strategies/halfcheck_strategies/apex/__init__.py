"""Adapters in the style of NVIDIA Apex's O1 and O2."""

from halfcheck_strategies.common.lazy import lazy_adapters

__getattr__ = lazy_adapters(__name__, ["Apex", "O1", "O2"])
