"""Reads the call stack to find out who made a call: which line of the user's code, or which module."""

import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType, TracebackType

from torch import nn

from halfcheck import torch_internals
from halfcheck.words import place

HALFCHECK = ("halfcheck", "halfcheck_strategies")
# A library is usually recognised by its folder, but these may also be run from a checkout.
LIBRARIES = {*HALFCHECK, "torch", "accelerate", "deepspeed", "lightning", "pytorch_lightning", "transformers", "peft"}
PASS_THROUGH_MODULES = (*HALFCHECK, *torch_internals.DISPATCHING_MODULES)
STANDARD_LIBRARY = os.path.dirname(os.__file__)


def is_within(module: str, packages: Iterable[str]) -> bool:
    """Tell whether a module is one of these packages or lies inside one."""
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def user_frames(thread: int | None = None) -> Iterator[FrameType]:
    """Yield the frames of the user's own code, innermost first: in this thread, or in the one of this id."""
    for frame, _ in traceback.walk_stack(sys._current_frames()[thread] if thread else sys._getframe()):
        package = _module_of(frame).partition(".")[0]
        file = frame.f_code.co_filename
        is_library = package in LIBRARIES or "-packages" in file or file.startswith(STANDARD_LIBRARY)
        is_generated = file.startswith("<")
        if (package == "__main__" or not is_library) and not is_generated:
            yield frame


def source_line(outside: object = None) -> str:
    """Return the line of the user's code that is running, such as `train.py:25`, past the methods of `outside`."""
    frames = (frame for frame in user_frames() if outside is None or frame.f_locals.get("self") is not outside)
    frame = next(frames, None)
    return place(frame.f_code.co_filename, frame.f_lineno) if frame else "an unknown line"


def running_module() -> nn.Module | None:
    """Return the innermost module whose forward pass is running."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "forward" and isinstance(module := frame.f_locals.get("self"), nn.Module):
            return module
    return None


def call_stack_hash() -> int:
    """Return a number that is the same whenever the user's code arrives here through the same calls."""
    return hash(tuple((frame.f_code, frame.f_lasti) for frame in user_frames()))


def calling_module(past: Iterable[str] = ()) -> str:
    """Return the name of the module that called the wrapped function or the operator that is running."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = _module_of(frame)
        if not is_within(module, (*PASS_THROUGH_MODULES, *past)):
            return module
    return ""


def without_probe_frames(trace: TracebackType | None) -> TracebackType | None:
    """Return a traceback as it would be without the probe. An error that halfcheck raised keeps all its frames."""
    entries = []
    while trace:
        entries.append(trace)
        trace = trace.tb_next
    if entries and not is_within(_module_of(entries[-1].tb_frame), HALFCHECK):
        hidden = (*HALFCHECK, torch_internals.OPERATOR_MODULE)
        entries = [entry for entry in entries if not is_within(_module_of(entry.tb_frame), hidden)]
    for entry in reversed(entries):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
