"""One command of a plan, and what became of it."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
NOT_RUN, CUT_OFF, OK = "not run", "cut off", "ok"


@dataclass
class Task:
    name: str
    arguments: list[str]
    """Python is run with these."""
    cost: float
    """How many ordinary cases of the suite take as long."""
    ranks: int = 0
    """It gets a GPU for each, as far as there are any. With 0 it runs on the CPU."""
    report: str | None = None
    """For a run of the suite, the name of the report that its cases go into."""
    cases: int | None = None
    """How many cases it must run, where that is known."""
    exit_code: int = 0
    """The one that counts as success."""
    prints: str = ""
    """Its output must also hold this."""
    lacks: list[str] = field(default_factory=list)
    """The modules that it needs and that are not installed. With any, it stays not run."""
    result: str = NOT_RUN
    seconds: float = 0.0

    @property
    def command(self) -> list[str]:
        return [sys.executable, *self.arguments]


def script(path: str, cost: float, *arguments: str, ranks: int = 0) -> Task:
    name = path.removeprefix("evidence/").removesuffix(".py").removesuffix("/run").replace("/", "-")
    return Task(name, [path, *arguments], cost, ranks)
