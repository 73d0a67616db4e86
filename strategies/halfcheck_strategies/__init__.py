"""The built-in adapters and watchers, with one folder for each framework.

In a folder, `adapters.py` and `over_*.py` serve the suite, `watch.py` serves `halfcheck run`, and `state.py` reads the
framework's masters, moments and loss scale. All register through the entry points in pyproject.toml, like any other.
The suite keeps one template process for each module that an entry point names.
"""

import sys

from halfcheck_strategies.old_modules import OldModuleImporter

# The hook goes first, or Python would take a folder that holds only an old __pycache__ for a namespace package.
sys.meta_path.insert(0, OldModuleImporter())
