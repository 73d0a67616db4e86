"""Python runs this file at start-up in each process of a watched script, since its folder is on PYTHONPATH.

The file only arranges for `patches.py` to be called once torch or a framework is imported. It imports nothing heavy,
so that the script's own settings still come before `import torch`.
"""

import importlib
import importlib.util
import os
import sys


def _after_torch(_: object) -> None:
    importlib.import_module("halfcheck")  # if it is halfcheck that imports torch, its own hook is still to come


def _after_framework(module: object) -> None:
    importlib.import_module("torch")
    importlib.import_module("halfcheck.script.probe.patches").attach(module)


# Another Python environment that the script starts has no halfcheck, and is left alone.
if "HALFCHECK_RUN_MODULES" in os.environ and importlib.util.find_spec("halfcheck"):
    from wrapt import register_post_import_hook

    register_post_import_hook(_after_torch, "torch")
    register_post_import_hook("halfcheck.script.probe.patches:install", "halfcheck")
    for _name in os.environ["HALFCHECK_RUN_MODULES"].split():
        register_post_import_hook(_after_framework, _name)

# Make way for the sitecustomize that this one hides.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
_this = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):
    importlib.import_module(__name__)
else:
    sys.modules[__name__] = _this
