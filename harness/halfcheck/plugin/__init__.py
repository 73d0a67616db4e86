"""The pytest plugin, which is opt-in, since options such as --device would collide with other projects' own."""

import pytest

from halfcheck.processes import templates


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    """Start the first template before the hooks are loaded, so that the two processes import torch side by side."""
    templates.start_spare()
    pluginmanager.import_plugin("halfcheck.plugin.hooks")
