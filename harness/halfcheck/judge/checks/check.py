"""The shape of a row in the table of checks, and the conditions that rows share."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from operator import attrgetter
from typing import Literal

from halfcheck.judge.facts import Facts
from halfcheck.judge.verdict import Finding

# Before the first step, after each step, after each step of a resumed run, and once the run is over.
Stage = Literal["start", "step", "resume", "end"]
Condition = Callable[[Facts], object]


def always(_: Facts) -> bool:
    return True


def never(_: Facts) -> bool:
    return False


def has_ranks(facts: Facts) -> bool:
    return len(facts.records) > 1


def has_loop(facts: Facts) -> bool:
    """Only a script has a loop of its own. The suite's is the adapter's, which the exact scenarios hold to account."""
    return facts.first.loop is not None


def was_applied(facts: Facts) -> bool:
    return facts.was_applied


@dataclass(frozen=True)
class Check:
    """A function of a step's `Facts` that yields findings, and when it runs."""

    column: str
    """The column of the closing table that the check belongs to."""
    run: Callable[[Facts], Iterable[Finding]]
    """The function, which is named for the property that must hold."""
    signatures: list[str]
    """All that the function can find."""
    _: KW_ONLY
    at: tuple[Stage, ...] = ("step",)
    when: Condition = always
    """Where this is false, the check has nothing to say, and nothing is missed."""
    needs: tuple[str, ...] = ()
    """The parts that the check reads and that may be None, such as "first.buffers" or "expected.schedule".
    Where one is, the check does not run, and goes under "Not judged"."""
    fatal: bool = False
    """A finding leaves nothing sound to go on from, so judging ends unless the finding is a known one."""
    warns: bool = False
    """What the check finds is legal and seldom meant. It is a warning, and no fault."""
    shown: Condition = always
    """Where this is false, passing shows too little for the closing table to say that the column was checked."""

    @property
    def subject(self) -> str:
        """The words that follow "whether" for this check under "Not judged"."""
        return self.run.__name__.replace("_", " ")

    def has_its_parts(self, facts: Facts) -> bool:
        return all(attrgetter(part)(facts) is not None for part in self.needs)
