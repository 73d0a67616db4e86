"""Keeps a watched script from changing the weights and checkpoints that were there before it.

A write to such a file goes to a scratch folder, from where the script also reads it back, and its removal is left out.
Once a step has been provoked, no new file of weights is written either. Where the script goes about it in a way that
cannot be diverted, it is stopped just before.

This module runs before torch is imported, and so imports nothing from halfcheck.
"""

import builtins
import functools
import hashlib
import io
import os
import pickle
import re
import shutil
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Client
from typing import Any, NoReturn

from halfcheck_checkpoints import Checkpoints, has_weights_suffix

SOCKET, SCRATCH, START = "HALFCHECK_RUN_SOCKET", "HALFCHECK_RUN_SCRATCH", "HALFCHECK_RUN_START"
WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
Call = Callable[..., Any]


class Wrapped:
    """A wrapped function which, like the builtin that it replaces, does not become a method of a class."""

    def __init__(self, original: Call, wrapper: Call) -> None:
        functools.update_wrapper(self, original)
        self._call = functools.partial(wrapper, original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__name__  # type: ignore[attr-defined]


class Guard:
    def __init__(self) -> None:
        self._is_provoked = False
        self._removed: set[str] = set()  # as far as the script knows
        self._reported: set[str] = set()
        self._checkpoints: Checkpoints | None = None

    def install(self) -> None:
        builtins.open = io.open = Wrapped(io.open, self._open)
        for name in ("remove", "unlink", "rmdir"):
            setattr(os, name, self._like(getattr(os, name), self._remove))
        shutil.rmtree = Wrapped(shutil.rmtree, self._remove)  # type: ignore[assignment]
        os.mkdir = self._like(os.mkdir, self._make_folder)
        os.rename = self._like(os.rename, self._rename)
        os.replace = self._like(os.replace, self._rename)
        os.symlink = self._like(os.symlink, self._link)
        sys.addaudithook(self._audit)

    def wrap_torch(self, module: Any) -> None:
        """torch and safetensors write their files from compiled code."""
        module.save = module.serialization.save = Wrapped(module.save, functools.partial(self._save, "f"))
        # TorchScript and torch.export go through these.
        writers = {"ScriptModule": "save", "ScriptFunction": "save", "PyTorchFileWriter": "__init__"}
        for name, method in writers.items():
            if owner := getattr(module, name, None) or getattr(module.jit, name, None):
                setattr(owner, method, self._as_method(getattr(owner, method)))

    def wrap_safetensors(self, module: Any) -> None:
        module.serialize_file = Wrapped(module.serialize_file, functools.partial(self._save, "filename"))

    def wrap_h5py(self, module: Any) -> None:
        create = module.File.__init__

        def open_file(file: Any, name: Any, *args: Any, **kwargs: Any) -> None:
            self._open(functools.partial(create, file), name, *args, **kwargs)

        module.File.__init__ = open_file

    def _as_method(self, original: Call) -> Call:
        def save(owner: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
            path = self._path(target)
            is_diverted = path and (self._is_provoked or self._is_off_limits(path, holds_weights=True))
            return original(owner, self._divert(path) if path and is_diverted else target, *args, **kwargs)

        return save

    # What can be diverted

    def _open(self, original: Call, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        path = self._path(file)
        if path and os.path.exists(self._stand_in(path)):
            file = self._stand_in(path)
        elif path and re.search("[wax+]", mode) and self._is_off_limits(path):
            file = self._divert(path)
            if "w" not in mode and os.path.isfile(path):
                shutil.copyfile(path, file)
        return original(file, mode, *args, **kwargs)

    def _save(self, keyword: str, original: Call, weights: Any, *args: Any, **kwargs: Any) -> Any:
        target = args[0] if args else kwargs.pop(keyword, None)
        if path := self._path(target):
            if self._is_provoked or self._is_off_limits(path, holds_weights=True):
                target = self._divert(path)
        elif self._is_provoked and (name := self._path(getattr(target, "name", None))):
            self._stop(f"it was about to save weights from a provoked step to {name}")
        return original(weights, target, *args[1:], **kwargs)

    def _remove(self, original: Call, path: Any, *args: Any, **kwargs: Any) -> Any:
        found = self._path(path, kwargs.get("dir_fd"))
        if found and os.path.exists(self._stand_in(found)):
            os.remove(self._stand_in(found))
        elif not (found and self._checkpoints_now().would_lose(found)) or found in self._removed:
            return original(path, *args, **kwargs)  # a script that keeps trying is stopped
        self._removed.add(found)
        self._report(found)

    def _make_folder(self, original: Call, path: Any, *args: Any, **kwargs: Any) -> None:
        found = self._path(path, kwargs.get("dir_fd"))
        is_gone = found and any((found + os.sep).startswith(each + os.sep) for each in self._removed)
        if not (is_gone and os.path.isdir(found or "")):
            original(path, *args, **kwargs)

    def _link(self, original: Call, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        """A link such as `latest.pt` is removed and made anew. The old one stays, so the new one is diverted."""
        link = self._path(dst, kwargs.get("dir_fd"))
        if not (link and link in self._removed):
            return original(src, dst, *args, **kwargs)
        target = os.path.abspath(os.path.join(os.path.dirname(link), os.fsdecode(src)))
        original(self._stand_in(target) if os.path.exists(self._stand_in(target)) else target, self._divert(link))

    def _rename(self, original: Call, src: Any, dst: Any, **kwargs: Any) -> Any:
        source, target = self._path(src, kwargs.get("src_dir_fd")), self._path(dst, kwargs.get("dst_dir_fd"))
        if source and target and os.path.exists(self._stand_in(source)) and not os.path.exists(source):
            return original(self._stand_in(source), self._divert(target))
        is_new_file = source and os.path.isfile(source) and not self._checkpoints_now().would_lose(source)
        if is_new_file and target and self._is_off_limits(target):
            return shutil.move(src, self._divert(target))
        return original(src, dst, **kwargs)

    # What cannot

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "halfcheck.provoked":
            self._is_provoked = True
        elif event == "open" and args[2] & WRITING:
            self._forbid("write to", args[0], None, self._is_off_limits)
        elif event == "os.truncate":
            self._forbid("truncate", args[0], None, self._is_off_limits)
        elif event in ("os.remove", "os.rmdir", "shutil.rmtree"):
            self._forbid("remove", args[0], args[1], self._checkpoints_now().would_lose)
        elif event == "os.rename":
            self._forbid("move", args[0], args[2], self._checkpoints_now().would_lose)
            self._forbid("replace", args[1], args[3], self._checkpoints_now().would_lose)

    def _forbid(self, verb: str, file: Any, folder: int | None, is_forbidden: Callable[[str], bool]) -> None:
        path = self._path(file, folder)
        if path and is_forbidden(path):
            if self._checkpoints_now().would_lose(path):
                self._stop(f"it was about to {verb} {path}, which was there before. Have it save to an empty folder")
            self._stop(f"it was about to {verb} {path}, which is a checkpoint's or would hold provoked weights")

    def _stop(self, reason: str) -> NoReturn:
        """Tell the supervisor, and wait for it to end this process."""
        with suppress(OSError, EOFError), Client(os.environ[SOCKET]) as supervisor:
            supervisor.send_bytes(pickle.dumps(("stopped", reason)))
            supervisor.recv_bytes()
        os.killpg(0, signal.SIGKILL)
        raise SystemExit

    # Paths

    def _path(self, file: Any, folder: int | None = None) -> str | None:
        """Return the absolute path of a file. None for a descriptor, a stream, a stand-in, or outside a run."""
        if not isinstance(file, str | bytes | os.PathLike) or SCRATCH not in os.environ:
            return None
        with suppress(OSError, ValueError):
            base = os.readlink(f"/proc/self/fd/{folder}") if folder not in (None, -1) else ""
            path = os.path.abspath(os.path.join(base, os.fsdecode(file)))
            return None if path.startswith(os.environ[SCRATCH] + os.sep) else path
        return None

    def _is_off_limits(self, path: str, holds_weights: bool = False) -> bool:
        is_provoked = self._is_provoked and has_weights_suffix(path)
        return is_provoked or self._checkpoints_now().would_change(path, holds_weights)

    def _checkpoints_now(self) -> Checkpoints:
        start = int(os.environ.get(START, 0))
        if self._checkpoints is None or self._checkpoints.start != start:
            self._checkpoints = Checkpoints(start)
        return self._checkpoints

    def _stand_in(self, path: str) -> str:
        return os.path.join(os.environ[SCRATCH], hashlib.sha256(os.fsencode(path)).hexdigest())

    def _divert(self, path: str) -> str:
        self._removed.discard(path)
        self._report(path)
        return self._stand_in(path)

    def _report(self, path: str) -> None:
        if path not in self._reported:
            self._reported.add(path)
            with suppress(OSError), Client(os.environ[SOCKET]) as supervisor:
                supervisor.send_bytes(pickle.dumps(("kept", path)))

    def _like(self, original: Call, wrapper: Call) -> Any:
        """Wrap one of the functions of `os` that say by their identity whether they take a folder's descriptor."""
        wrapped = Wrapped(original, wrapper)
        if original in os.supports_dir_fd:
            os.supports_dir_fd.add(wrapped)
        return wrapped
