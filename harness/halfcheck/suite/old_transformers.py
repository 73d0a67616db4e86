"""Lets an earlier release of transformers be imported beside the packages of a later one."""

import importlib.metadata
import sys
from contextlib import suppress
from functools import cache

from packaging.requirements import Requirement


@cache
def hide_unsupported_kernels() -> None:
    """transformers imports its optional `kernels` package if there is one, and fails on a release that it rules out."""
    with suppress(importlib.metadata.PackageNotFoundError):
        installed = importlib.metadata.version("kernels")
        wanted = (Requirement(each) for each in importlib.metadata.requires("transformers") or ())
        if any(each.name == "kernels" and installed not in each.specifier for each in wanted):
            sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
