"""Collects how the configs that run differ from the file, and words it for the header."""

from collections.abc import Iterable
from typing import Any

from halfcheck import Scenario
from halfcheck_strategies.deepspeed.config.filling import BY_HIDDEN
from halfcheck_strategies.deepspeed.config.fitting import is_users
from halfcheck_strategies.deepspeed.config.reading import Flat, show
from halfcheck_strategies.deepspeed.config.settings import AUTO

MOST_VALUES = 6  # on one line; more numbers are shown as a range
MOST_NAMES = 3  # of scenarios on one line


class Changes:
    """Collects, over all scenarios, the keys that were filled in or overridden."""

    def __init__(self, written: Flat) -> None:
        self._written = written
        self._filled: dict[str, list[Any]] = {}
        self._overridden: dict[str, list[Any]] = {}
        self._where: dict[str, list[str]] = {}
        self._longer: dict[str, int] = {}
        self._all: set[str] = set()

    def add(self, offered: Scenario, scenario: Scenario, config: Flat) -> None:
        """Note how the config for a fitted scenario differs from the file. `offered` is the scenario before fitting."""
        name = scenario.name
        self._all.add(name)
        if extra := scenario.steps - offered.steps:
            self._longer[name] = max(extra, self._longer.get(name, 0))
        for key in self._written | config:
            before = self._written.get(key)
            now = config.get(key)
            if key.startswith("scheduler.") and not scenario.schedule:  # one line stands for the whole section
                if key != "scheduler.type":
                    continue
                now = "none"
            if before == AUTO and now != AUTO:
                self._filled.setdefault(key, []).append(_filled_with(key, now, scenario))
            elif before != now:
                self._overridden.setdefault(key, []).append(now)
                self._where.setdefault(key, []).append(name)

    def lines(self) -> list[str]:
        lines = [f'"auto": {key} = {_values(values)}' for key, values in self._filled.items()]
        for key, values in self._overridden.items():
            before = show(self._written[key]) if key in self._written else "not set"
            lines.append(f"overridden: {key} ({before}) = {_values(values)} in {self._names(self._where[key])}")
        if self._longer:
            lines.append(
                f"up to {max(self._longer.values())} more steps, for the file's loss scale to come down "
                f"or its warm-up to leave 0, in {self._names(self._longer)}"
            )
        return lines

    def _names(self, names: Iterable[str]) -> str:
        unique = list(dict.fromkeys(names))
        if len(unique) == len(self._all) > 1:
            return "every scenario"
        shown = ", ".join(unique[:MOST_NAMES])
        more = len(unique) - MOST_NAMES
        return f"{shown} and {more} more" if more > 0 else shown


def _filled_with(key: str, value: Any, scenario: Scenario) -> Any:
    """Return what to show for a key that was "auto"."""
    if value is None:
        return "DeepSpeed's default"
    if key in BY_HIDDEN and is_users(scenario):
        return BY_HIDDEN[key]
    return value


def _values(values: list[Any]) -> str:
    numbers = all(isinstance(value, int | float) for value in values)
    ordered = sorted(values) if numbers else values
    words = list(dict.fromkeys(value if isinstance(value, str) else show(value) for value in ordered))
    if numbers and len(words) > MOST_VALUES:
        return f"{words[0]} to {words[-1]}"
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last
