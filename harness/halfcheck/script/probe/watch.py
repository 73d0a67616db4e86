"""The probe's side of the public `halfcheck.Watch`, through which a framework's plug-in reports what it sees."""

import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from halfcheck.record.loop import Setup
from halfcheck.script.framework import Watch
from halfcheck.script.probe.clipping import ClippingWrappers
from halfcheck.script.probe.doubts import Doubts
from halfcheck.script.probe.link import Link
from halfcheck.script.probe.patcher import Call, Patcher
from halfcheck.script.probe.promises import Promises
from halfcheck.script.probe.recorder import ScriptRecorder
from halfcheck.script.probe.stepping import StepWrappers
from halfcheck.spec.objective import Promise


@dataclass(kw_only=True, eq=False)
class ProbeWatch(Watch):
    """Hands each call of a plug-in on to the part of the probe that deals with it. `Watch` documents the methods."""

    link: Link
    setup: Setup
    doubts: Doubts
    patcher: Patcher
    recorder: ScriptRecorder
    promises: Promises
    steps: StepWrappers
    clips: ClippingWrappers

    def wrap(self, owner: Any, name: str, wrapper: Call) -> None:
        def guarded(original: Call, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return wrapper(original, *args, **kwargs)
            except AttributeError as error:
                if _may_come_from(original, error):
                    raise
                # The plug-in has read a name that this release lacks, which is not the script's fault.
                self.cannot_follow(
                    f"halfcheck's wrapper of {original.__module__}.{original.__qualname__} does not fit this release "
                    f"of the framework; please report this\n{traceback.format_exc()}"
                )

        self.patcher.wrap(owner, name, guarded)

    def saw(self, name: str, words: str, precision: str | None = None) -> None:
        self.setup.frameworks[name] = words
        if precision in ("fp16", "bf16"):
            self.setup.asked.setdefault(precision, words)

    def promising(self, promise: Promise) -> AbstractContextManager[None]:
        return self.promises.promising(promise)

    def expecting_promise(self, by: str, optimizers: Callable[[], Iterable[Any]]) -> AbstractContextManager[None]:
        return self.promises.expecting(by, optimizers)

    def stepping(self, optimizer: Any, skipped: Callable[[], bool] | None = None) -> AbstractContextManager[None]:
        return self.steps.stepping(optimizer, skipped)

    def clipping(self, limit: float, clip: Callable[[], Any]) -> Any:
        return self.clips.observe(limit, clip)

    def rounded(self, name: str, buffer: torch.Tensor) -> None:
        self.recorder.watch_rounded_buffer(name, buffer)

    def doubt(self, reason: str) -> None:
        self.doubts.cover_all(reason)

    def cannot_follow(self, reason: str) -> NoReturn:
        self.link.cannot_follow(reason)


def _may_come_from(function: Call, error: Exception) -> bool:
    """Tell whether an error may have been raised during a call of this function."""
    code = getattr(function, "__code__", None)  # a builtin leaves no frame
    return code is None or any(frame.f_code is code for frame, _ in traceback.walk_tb(error.__traceback__))
