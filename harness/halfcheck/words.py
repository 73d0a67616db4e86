"""Phrases that messages share."""

from collections.abc import Iterable


def some(names: Iterable[str], shown: int = 3) -> str:
    """Return the first few names, and say how many more there are."""
    names = list(names)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def either(phrases: Iterable[str]) -> str:
    """Return the phrases as a list that ends with "or"."""
    *others, last = phrases
    return f"{', '.join(others)}, or {last}" if others else last


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
