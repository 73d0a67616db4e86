"""Keeps one template process for each key on this machine, and restarts any that has died."""

import atexit
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from halfcheck.processes.template import Template

Call = Callable[[], Any]
CALL_TIMEOUT = 1800.0  # seconds: ends a hung import, and leaves room for a slow compiler
LAUNCHER_VARIABLES = (
    "TORCHELASTIC_",
    "ROLE_",
    "GROUP_",
    "LOCAL_RANK",
    "LOCAL_WORLD",
    "RANK",
    "WORLD_SIZE",
    "MASTER_",
)
NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}
_spares: list[Template] = []


def child_environment(own: dict[str, str]) -> dict[str, str]:
    """Return this process's environment as a child should have it: with our import path, and no launcher's rank."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(LAUNCHER_VARIABLES)}
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return inherited | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"} | own


def _template_environment(own: dict[str, str]) -> dict[str, str]:
    return {
        "TORCH_FR_BUFFER_SIZE": "256",  # collectives that the flight recorder keeps
        # With the heap in huge pages, a fork has few page tables to copy, and an exit few to free.
        "PYTHONMALLOC": "malloc",
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        **child_environment(own),
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # else older torch starts a thread as soon as it is imported
    }


def start_spare() -> None:
    """Start a template for the CPU before any option is known. This module imports no torch, so that can be early."""
    _spares.append(Template(_template_environment(NO_GPUS)))
    atexit.register(_spares[-1].close)


class Templates:
    def __init__(self, spawn: bool, environment: dict[str, str], progress: Callable[[str], None]) -> None:
        self._spawn = spawn
        self._progress = progress
        self._environment = _template_environment(environment)
        self._live: dict[str, Template] = {}
        self._warm_ups: dict[str, list[Call]] = defaultdict(list)
        self._unforkable: set[str] = set()

    def spawns(self, key: str) -> bool:
        return self._spawn or key in self._unforkable

    def warm(self, calls: dict[str, Call], doing: str, meanwhile: Call = lambda: None) -> dict[str, Any]:
        """Run one call in each template, side by side. A template that is restarted repeats its calls."""
        for key, call in calls.items():
            self.get(key).submit(call)
        meanwhile()
        results = {key: self._result(key, doing) for key in calls}
        for key, call in calls.items():
            self._warm_ups[key].append(call)
        return results

    def call(self, key: str, call: Call, doing: str) -> Any:
        self.get(key).submit(call)
        return self._result(key, doing)

    def get(self, key: str) -> Template:
        if key in self._live and not self._live[key].alive:
            self._live.pop(key).close()
        if key not in self._live:
            self._live[key] = self._new()
            if not self.spawns(key):
                for call in self._warm_ups[key]:
                    self.call(key, call, "restarting the template")
        if key not in self._live:  # a warm-up made it unsafe to fork, and so it was closed
            return self.get(key)
        return self._live[key]

    def _new(self) -> Template:
        if _spares:
            spare = _spares.pop()
            if spare.alive and NO_GPUS.items() <= self._environment.items():
                spare.adopt(self._environment)
                return spare
            spare.close()
        return Template(self._environment)

    def _result(self, key: str, doing: str) -> Any:
        template = self._live[key]
        result = template.result(CALL_TIMEOUT, lambda seconds: self._progress(f"{doing} ({key}, {seconds:.0f} s)"))
        if template.hazard:
            if not self.spawns(key):
                self._progress(f"{key} cannot be forked, because {template.hazard}: its ranks are spawned")
            self._unforkable.add(key)
            self._live.pop(key).close()
        return result

    def close(self) -> None:
        while self._live:
            self._live.popitem()[1].close()
