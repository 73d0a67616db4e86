"""Reads the files that users bring, within limits that keep a wrong file from taking long to refuse."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from halfcheck.errors import BadInput

StrPath = str | os.PathLike[str]

MIB = 2**20
MOST_LEVELS = 32
TOO_DEEP = f"it is nested more than {MOST_LEVELS} levels deep, which is the limit"


def as_path(name: str, value: StrPath) -> Path:
    """Return the value of the argument `name` as a path."""
    return Path(as_text(name, value))


def as_text(name: str, value: StrPath) -> str:
    if not isinstance(value, str | os.PathLike):
        raise BadInput(f"{name} holds {value!r}; give a string or a path")
    return os.fspath(value)


def load(path: Path, parse: Callable[[str], Any], most_mib: int = 1) -> Any:
    """Return what `parse` makes of the file's text. It is for the caller to name the file in a `BadInput`."""
    try:
        with path.open("rb") as file:
            content = file.read(most_mib * MIB + 1)
    except OSError as error:
        raise BadInput(f"it cannot be read: {error.strerror}") from None
    if len(content) > most_mib * MIB:
        raise BadInput(f"it is larger than {most_mib} MiB, which is the limit")
    try:
        tree = parse(content.decode(json.detect_encoding(content), "replace"))
    except RecursionError:
        raise BadInput(TOO_DEEP) from None
    level = [tree]
    for _ in range(MOST_LEVELS):
        children = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        )
        level = [child for each in children for child in each if isinstance(child, dict | list)]
    if level:
        raise BadInput(TOO_DEEP)
    return tree
