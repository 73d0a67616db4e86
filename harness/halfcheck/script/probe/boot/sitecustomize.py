"""Python runs this file at start-up in each process of a watched script, since its folder is on PYTHONPATH.

The file guards the user's checkpoints, and arranges for `patches.py` to be called once torch or a framework is
imported. It imports nothing heavy, so that the script's own settings still come before `import torch`.
"""

import ctypes
import functools
import importlib
import importlib.util
import mmap
import os
import random
import subprocess
import sys
from typing import Any

_FOLDER = os.path.dirname(__file__)
_start_child: Any = subprocess.Popen.__init__


def _after_torch(_: object) -> None:
    importlib.import_module("halfcheck")  # if it is halfcheck that imports torch, its own hook is still to come


def _after_framework(module: object) -> None:
    importlib.import_module("torch")
    importlib.import_module("halfcheck.script.probe.patches").attach(module)


@functools.wraps(_start_child)
def _start_watched_child(process: Any, *args: Any, env: Any = None, **kwargs: Any) -> None:
    """Keep the probe in a child whose environment the script has set."""
    env = dict(os.environ if env is None else env)
    if all(isinstance(name, str) for name in env):
        folders = [folder for folder in env.get("PYTHONPATH", "").split(os.pathsep) if folder not in ("", _FOLDER)]
        env |= {name: value for name, value in os.environ.items() if name.startswith("HALFCHECK_RUN_")}
        env["PYTHONPATH"] = os.pathsep.join([_FOLDER, *folders])
    _start_child(process, *args, env=env, **kwargs)


# Another Python environment that the script starts has no halfcheck. It is stopped if it loads torch.
if "HALFCHECK_RUN_MODULES" in os.environ and importlib.util.find_spec("halfcheck"):
    from halfcheck_guard import Guard
    from wrapt import register_post_import_hook

    # This file in its memory map shows the reaper that a process, and each fork of it, is watched.
    with open(__file__, "rb") as _file:
        _mark = mmap.mmap(_file.fileno(), 0, access=mmap.ACCESS_READ)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_mark))  # it has to outlast Python's shutdown, as torch's library does
    _guard = Guard()
    _guard.install()
    subprocess.Popen.__init__ = _start_watched_child  # type: ignore[method-assign, assignment]
    register_post_import_hook(_guard.wrap_torch, "torch")
    register_post_import_hook(_guard.wrap_safetensors, "safetensors")
    register_post_import_hook(_guard.wrap_h5py, "h5py")
    register_post_import_hook(_after_torch, "torch")
    register_post_import_hook("halfcheck.script.probe.patches:install", "halfcheck")
    for _name in os.environ["HALFCHECK_RUN_MODULES"].split():
        register_post_import_hook(_after_framework, _name)
    if os.environ.get("HALFCHECK_RUN_SEED"):  # a script may draw before it imports torch
        _seed = int(os.environ["HALFCHECK_RUN_SEED"])
        random.seed(_seed)
        register_post_import_hook(lambda module: module.seed(_seed), "numpy.random")

# Make way for the sitecustomize that this one hides.
sys.path[:] = [folder for folder in sys.path if folder != _FOLDER]
_this = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):
    importlib.import_module(__name__)
else:
    sys.modules[__name__] = _this
