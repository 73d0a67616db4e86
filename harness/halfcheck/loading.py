"""Finds the object behind `file.py:name` or `module:name`."""

import importlib
import importlib.util
import sys
import traceback
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from halfcheck.errors import BadInput


def absolute(reference: str) -> str:
    """Return the same reference, made independent of the current folder."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise BadInput(f"{reference!r} names no object: write file.py:name or module:name")
    if not source.endswith(".py"):
        return reference
    path = Path(source).expanduser()
    if not path.is_file():
        raise BadInput(f"{reference}: there is no file {source}")
    return f"{path.resolve()}:{name}"


def load(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    with blaming(f"cannot import {source}"):
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
        has_name = hasattr(module, name)  # a lazy package imports only now
    if not has_name:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise BadInput(f"{source} has no {name!r}; it defines: {', '.join(own) or 'nothing'}")
    return getattr(module, name)


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn an exception in the user's code into one line that says where it was raised."""
    try:
        yield
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        ours = str(Path(__file__).parent)
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith((ours, "<"))]
        frames = [frame for frame in frames if "/lib/python" not in frame.filename]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        fix = "; install it, or put it on PYTHONPATH" if isinstance(error, ModuleNotFoundError) else ""
        raise BadInput(f"{what}: {type(error).__name__}: {error}{where}{fix}") from None


def _import_file(path: Path) -> ModuleType:
    name = f"{path.stem}_{zlib.crc32(bytes(path)):x}"  # never shadows an installed module of that name
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.path.append(str(path.parent))  # so that it can import its neighbours
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
