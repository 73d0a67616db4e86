"""What importing a part of halfcheck_strategies brings along. The contracts in pyproject.toml cover the rest."""

import importlib
import pkgutil
import subprocess
import sys

import pytest

import halfcheck_strategies

PACKAGES = [
    module.name
    for module in pkgutil.iter_modules(halfcheck_strategies.__path__, "halfcheck_strategies.")
    if module.ispkg
]


def modules_after_importing(*names):
    code = f"import sys, {', '.join(names)}; print(*sys.modules)"
    return set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split())


def test_a_frameworks_package_imports_neither_its_adapters_nor_its_framework():
    modules = modules_after_importing(*PACKAGES)
    assert "halfcheck_strategies.deepspeed" in modules
    assert not {name for name in modules if name.endswith(".adapters")}
    assert not modules & {"accelerate", "deepspeed", "lightning", "torch", "transformers"}


def test_a_package_offers_its_adapters_and_nothing_else():
    from halfcheck_strategies import apex

    assert apex.O2 is importlib.import_module("halfcheck_strategies.apex.adapters").O2
    assert not hasattr(apex, "O3")


def test_an_old_module_name_gives_the_same_objects():
    from halfcheck_strategies.fsdp_watch import Fsdp

    from halfcheck_strategies.fsdp.watch import FsdpWatcher

    assert Fsdp is FsdpWatcher
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("halfcheck_strategies.fsdp_never_released")
