"""Reads and turns off the settings that let fp32 operators compute with fewer bits, as in TF32.

Torch has two interfaces for them: the old flags and, since 2.9, `fp32_precision`. Reading an old flag raises once a
program has used the new interface to set something that the flag cannot express.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from halfcheck import torch_internals

HAS_NEW_INTERFACE = hasattr(torch.backends, "fp32_precision")
# Each of these kinds of operator has a setting of its own.
PRODUCTS, CONVOLUTIONS, RECURRENT_LAYERS = "matrix products", "convolutions", "recurrent layers"
KINDS = frozenset({PRODUCTS, CONVOLUTIONS, RECURRENT_LAYERS})


def allowed_on_gpus() -> frozenset[str]:
    """Return the kinds of operator that a GPU may now run in TF32."""
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return frozenset()
    cudnn: Any = torch.backends.cudnn
    if HAS_NEW_INTERFACE:
        settings = {PRODUCTS: torch.backends.cuda.matmul, CONVOLUTIONS: cudnn.conv, RECURRENT_LAYERS: cudnn.rnn}
        return frozenset(kind for kind, setting in settings.items() if setting.fp32_precision == "tf32")
    kinds = {CONVOLUTIONS, RECURRENT_LAYERS} if cudnn.allow_tf32 else set()
    if torch.get_float32_matmul_precision() != "highest":
        kinds.add(PRODUCTS)
    return frozenset(kinds)


def turn_off() -> None:
    """Make fp32 operators compute in fp32 on every device."""
    # The old flags go first, so that the two interfaces still agree if the program has used only those.
    if _old_matmul_flag() in ("high", "medium"):
        torch.set_float32_matmul_precision("highest")
    if _old_cudnn_flag():
        torch_internals.set_cudnn_allow_tf32(False)
    for setting in _new_settings():
        if setting.fp32_precision not in ("none", "ieee"):
            setting.fp32_precision = "ieee"


@contextmanager
def turned_off() -> Iterator[None]:
    """Make fp32 operators compute in fp32, and put the program's settings back afterwards."""
    matmul_flag = _old_matmul_flag()
    cudnn_flag = _old_cudnn_flag()
    precisions = [(setting, setting.fp32_precision) for setting in _new_settings()]
    turn_off()
    try:
        yield
    finally:
        if matmul_flag in ("high", "medium"):
            torch.set_float32_matmul_precision(matmul_flag)
        if cudnn_flag:
            torch_internals.set_cudnn_allow_tf32(True)
        for setting, precision in precisions:
            if setting.fp32_precision != precision:
                setting.fp32_precision = precision


def _new_settings() -> list[Any]:
    if not HAS_NEW_INTERFACE:
        return []
    cudnn: Any = torch.backends.cudnn
    mkldnn: Any = torch.backends.mkldnn
    return [torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]


def _old_matmul_flag() -> Any:
    return _if_readable(torch.get_float32_matmul_precision)


def _old_cudnn_flag() -> Any:
    return _if_readable(lambda: torch.backends.cudnn.allow_tf32)


def _if_readable(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except RuntimeError:
        return None
