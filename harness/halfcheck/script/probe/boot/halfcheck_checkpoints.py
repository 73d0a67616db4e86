"""Tells which files and folders hold weights from before a run. It imports nothing from halfcheck."""

import os
import re
from contextlib import suppress

WEIGHTS = re.compile(r"\.(pt|pth|ckpt|safetensors|bin|distcp|gguf|onnx|h5|keras|npz|nemo|th|model|weights)(\.\w+)?$")
CHECKPOINT = re.compile(r"(checkpoint|ckpt|global_step|step|epoch|iter)[-_=]?\d", re.IGNORECASE)
TORCH_MARKS = (b"data.pkl", b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19")  # near the start of its two formats
BOOKKEEPING = re.compile(r"\.(lock|pyc|log)(\.\d+)?$|__pycache__")


def has_weights_suffix(path: str) -> bool:
    return bool(WEIGHTS.search(path)) and not BOOKKEEPING.search(path)


class Checkpoints:
    """A file is *old* if it has not changed since the run's start, which is given in nanoseconds.

    A folder with an old file of weights in it is a checkpoint's, and so are its other old files. The working folder and
    the temporary one hold much else, so there only the weights themselves count.
    """

    def __init__(self, start: int) -> None:
        self.start = start
        self._plain_folders = {os.getcwd(), os.path.expanduser("~"), os.environ.get("TMPDIR"), "/tmp"}

    def would_change(self, path: str, holds_weights: bool = False) -> bool:
        """Tell whether writing to this path would change old weights or a checkpoint."""
        path = os.path.realpath(path)
        if BOOKKEEPING.search(path):
            return False
        folder = os.path.dirname(path)
        if self._is_old(path):
            return holds_weights or self._is_old_weights(path) or self._is_checkpoint(folder)
        is_numbered = CHECKPOINT.search(os.path.basename(folder))  # an output folder may get new files
        return bool(is_numbered) and not os.path.exists(path) and self._is_checkpoint(folder)

    def would_lose(self, path: str) -> bool:
        """Tell whether removing or moving this path would take away old weights or a part of a checkpoint."""
        if not os.path.isdir(path) or os.path.islink(path):
            return self._is_old(path) and self.would_change(path)
        return any(self._has_old_weights(folder) for folder, _, _ in os.walk(path))

    def _is_checkpoint(self, folder: str) -> bool:
        return folder not in self._plain_folders and self._has_old_weights(folder)

    def _has_old_weights(self, folder: str) -> bool:
        with suppress(OSError):
            paths = [os.path.join(folder, name) for name in os.listdir(folder)]
            is_numbered = CHECKPOINT.search(os.path.basename(folder))
            return any(self._is_old(path) and (is_numbered or has_weights_suffix(path)) for path in paths)
        return False

    def _is_old(self, path: str) -> bool:
        with suppress(OSError):
            return os.path.isfile(path) and os.stat(path).st_mtime_ns < self.start
        return False

    def _is_old_weights(self, path: str) -> bool:
        if has_weights_suffix(path):
            return True
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                head = os.read(descriptor, 256)
                return any(mark in head for mark in TORCH_MARKS)
            finally:
                os.close(descriptor)
        return False
