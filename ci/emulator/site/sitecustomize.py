"""Python runs this at start-up in every process under ci/emulate-cuda. It waits until torch is imported."""

import ctypes
import importlib
import os
import sys

from wrapt import register_post_import_hook


class LoadBeforeTorch:
    """torch looks for CUDA's hooks only once, while it is being imported."""

    @staticmethod
    def find_spec(name, *_):
        if name == "torch._C":
            ctypes.CDLL(os.environ["CUDA_EMULATOR_LIBRARY"])


def emulate(_):
    for part in ("emulated_runtime", "emulated_nccl", "emulated_attention", "emulated_layers", "emulated_rnn"):
        importlib.import_module(part).install()


sys.meta_path.insert(0, LoadBeforeTorch)
register_post_import_hook(emulate, "torch")
