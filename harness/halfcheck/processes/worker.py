"""A process of its own for code that must not run in the session's, such as a user's workload."""

import gc
import itertools
import pickle
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from halfcheck.errors import BadInput, NoReference, Unavailable
from halfcheck.processes.template import Template
from halfcheck.processes.templates import CALL_TIMEOUT, child_environment

T = TypeVar("T")
_remote_objects: dict[int, Any] = {}  # in the worker
_numbers = itertools.count()
_last_result: list[Any] = []  # it may be pickled by reference to files, which the caller has yet to open


class RemoteObject:
    """An object of this class stays in the worker. The caller gets a proxy, through which it can call methods."""


@dataclass(frozen=True)
class _Handle:
    number: int


class Worker:
    """A process that runs calls. It starts with the first, and again after one that it did not survive."""

    def __init__(self, environment: dict[str, str], progress: Callable[[str], None]) -> None:
        self._environment = environment
        self._progress = progress
        self._process: Template | None = None
        self._released: list[int] = []

    def call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Return what the function returns there, or raise `TemplateLost`.

        A `BadInput`, `NoReference` or `Unavailable` that it raises there is raised here.
        """
        if not (self._process and self._process.alive):
            self.close()
            self._process = Template(child_environment(self._environment), "the workload's process")
            self._released = []
        released = list(self._released)
        self._released.clear()  # in place, since the proxies' finalizers append to this very list
        # Pickled here, since a connection would pass tensors through shared memory.
        request = pickle.dumps(partial(function, *args, **kwargs), pickle.HIGHEST_PROTOCOL)
        self._process.submit(partial(_serve, request, released, torch.get_num_threads()))
        del request
        result = pickle.loads(self._process.result(CALL_TIMEOUT, self._waiting))
        if isinstance(result, Exception):
            raise result
        if isinstance(result, _Handle):
            proxy: Any = _Proxy(self, result.number)
            weakref.finalize(proxy, self._released.append, result.number)
            return proxy
        return result

    def _waiting(self, seconds: float) -> None:
        self._progress(f"running the workload in plain PyTorch ({seconds:.0f} s)")

    def close(self) -> None:
        if self._process:
            self._process.close()


class NoWorker:
    """A stand-in for a worker, which makes the calls in this process."""

    def call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        return function(*args, **kwargs)

    def close(self) -> None:
        pass


class _Proxy:
    def __init__(self, worker: Worker, number: int) -> None:
        self._worker = worker
        self._number = number

    def __getattr__(self, method: str) -> Callable[..., Any]:
        # A closure over the proxy, so that the object outlives the call.
        return lambda *args, **kwargs: self._worker.call(_call_method, self._number, method, *args, **kwargs)


def _call_method(number: int, method: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(_remote_objects[number], method)(*args, **kwargs)


def _serve(request: bytes, released: list[int], threads: int) -> bytes:
    gc.unfreeze()  # a template freezes its heap after each call, for the sake of forks that a worker never makes
    gc.enable()
    torch.set_num_threads(threads)
    _last_result.clear()
    for number in released:
        del _remote_objects[number]
    try:
        call = pickle.loads(request)
        if call.func is not _call_method:  # something new begins, so let go of the last model's cycles
            gc.collect()
        result = call()
    except (BadInput, NoReference, Unavailable) as error:
        result = error
    if isinstance(result, RemoteObject):
        number = next(_numbers)
        _remote_objects[number] = result
        result = _Handle(number)
    _last_result.append(result)
    return pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
