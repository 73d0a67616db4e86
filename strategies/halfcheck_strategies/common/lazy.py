"""Lets a framework's package offer its adapters without importing them along with its watcher."""

import importlib
from collections.abc import Callable, Collection
from typing import Any


def lazy_adapters(package: str, names: Collection[str]) -> Callable[[str], Any]:
    """Return a `__getattr__` for the package, which takes these names from its module `adapters` on first use.

    A watcher runs in the user's process, where the adapters' shims and imports would change what is being judged.
    """

    def get_adapter(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.adapters"), name)

    return get_adapter
