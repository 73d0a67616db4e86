"""Phrases that messages share."""

import difflib
import os
from collections.abc import Iterable


def some(names: Iterable[str], shown: int = 3) -> str:
    """Return the first few names, and say how many more there are."""
    names = list(names)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def either(phrases: Iterable[str]) -> str:
    """Return the phrases as a list that ends with "or"."""
    *others, last = phrases
    return f"{', '.join(others)}, or {last}" if others else last


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a guess in brackets, with a space before it, or nothing if no known word is close."""
    return "".join(f" (did you mean {near}?)" for near in difflib.get_close_matches(word, known, 1))


def place(file: str, line: int) -> str:
    """Name a line by its path from the working folder, if the file lies in that."""
    relative = os.path.relpath(file)
    return f"{file if relative.startswith(os.pardir) else relative}:{line}"


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
