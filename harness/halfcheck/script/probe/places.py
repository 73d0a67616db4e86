"""Finds out who made a call: which line of the user's code, or which module."""

import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType, TracebackType

OURS = ("halfcheck", "halfcheck_strategies")
# Libraries are usually told by their folder. These may also lie in a checkout.
LIBRARIES = {*OURS, "torch", "accelerate", "deepspeed", "lightning", "pytorch_lightning", "transformers", "peft"}
# Calls pass through these on their way from the caller to us.
GO_BETWEENS = (*OURS, "torch._tensor", "torch._ops", "torch._compile", "torch._dynamo", "torch.utils._contextlib")
UNKNOWN = "an unknown line"


def within(module: str, packages: Iterable[str]) -> bool:
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def user_frames() -> Iterator[FrameType]:
    """Yield the frames of the user's own code, innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package, file = _module(frame).partition(".")[0], frame.f_code.co_filename
        library = package in LIBRARIES or "-packages" in file or file.startswith(os.path.dirname(os.__file__))
        if (package == "__main__" or not library) and not file.startswith("<"):
            yield frame


def place() -> str:
    """Return the file and the line of the user's code that is running."""
    for frame in user_frames():
        file = os.path.relpath(frame.f_code.co_filename)
        return f"{frame.f_code.co_filename if file.startswith(os.pardir) else file}:{frame.f_lineno}"
    return UNKNOWN


def site() -> int:
    """Return a number that is the same whenever the user's code comes here by the same calls."""
    return hash(tuple((frame.f_code, frame.f_lasti) for frame in user_frames()))


def caller() -> str:
    """Return the name of the module that made the current call."""
    modules = (_module(frame) for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((module for module in modules if not within(module, GO_BETWEENS)), "")


def without_ours(trace: TracebackType | None) -> TracebackType | None:
    """Return a traceback as it would be in a script that is not watched, unless the error is ours."""
    entries = []
    while trace:
        entries.append(trace)
        trace = trace.tb_next
    kept = [each for each in entries if not within(_module(each.tb_frame), (*OURS, "torch._ops"))]
    if entries and within(_module(entries[-1].tb_frame), OURS):
        kept = entries
    for each in reversed(kept):
        trace = TracebackType(trace, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return trace


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""
