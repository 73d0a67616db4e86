"""Finds the line and the module that call an operator."""

import functools
import sys
from types import CodeType, FrameType

from torch import nn

from halfcheck import torch_internals
from halfcheck.script.probe.callers import HALFCHECK, STANDARD_LIBRARY, is_within
from halfcheck.tape.sites import Place, Site

# These only hand a call on, so their caller's line is the one to change.
PASSING_ON = (*HALFCHECK, "torch", "einops", "deepspeed.runtime.zero")


def current() -> Site:
    place, modules, in_torch = Place("", 0), list[nn.Module](), 0
    frame: FrameType | None = sys._getframe(1)
    while frame and not (place.file and modules):
        code = frame.f_code
        if code is torch_internals.MODULE_CALL:
            modules.append(frame.f_locals["self"])
        elif not place.file and not _passes_on(code, frame.f_globals.get("__name__") or ""):
            in_torch = len(modules)
            place = Place(code.co_filename, frame.f_lineno, type(modules[0]).__name__ if in_torch > 1 else "")
        frame = frame.f_back
    return Site(place, modules[0] if modules else None)


@functools.cache
def _passes_on(code: CodeType, module: str) -> bool:
    file = code.co_filename
    is_standard = file.startswith(STANDARD_LIBRARY) and "-packages" not in file
    return is_within(module, PASSING_ON) or is_standard or file.startswith("<")
