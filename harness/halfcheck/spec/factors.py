"""A factor is one way in which scenarios differ, and a combination gives some factors a value."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from halfcheck.spec.scenario import Scenario

Combination = frozenset[str]  # the names of its values; every other factor stays plain


@dataclass(frozen=True)
class FactorValue:
    """A value that a factor can take in place of its plain one, such as `fused` for the kernel."""

    factor: str
    name: str
    """It is part of test ids. A name such as `resume.export` stands for a special case of `resume`."""
    change: Callable[[Scenario], Scenario | None]
    """Returns the scenario with this value, or None if that does not go with a value of an earlier factor."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w+(\.\w+)*", self.name):
            raise ValueError(f"the name of a factor's value takes letters, digits, _ and dots, not {self.name!r}")


def simpler(name: str) -> str | None:
    """Return the value that this one is a special case of, if any."""
    return name.rpartition(".")[0] or None


def with_simpler(names: Iterable[str]) -> frozenset[str]:
    """Return these values, and all that they are special cases of."""
    found = set()
    for name in names:
        value: str | None = name
        while value:
            found.add(value)
            value = simpler(value)
    return frozenset(found)


def spelled(names: Iterable[str]) -> str:
    """Write values as test ids and --combine have them."""
    return "+".join(names) or "nothing"


def parsed(text: str) -> Combination:
    """Read what `spelled` wrote. Commas may stand for the plus signs, and a whole test id for its values."""
    values = text.partition("-")[0] if text.startswith("with+") else text
    return frozenset(re.split(r"[+,\s]+", values)) - {"", "nothing", "with"}
