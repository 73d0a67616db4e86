"""The adapter for torchao's float8 training. `halfcheck run` follows it without a watcher."""

from halfcheck_strategies.common.lazy import lazy_adapters

__getattr__ = lazy_adapters(__name__, ["Float8"])
