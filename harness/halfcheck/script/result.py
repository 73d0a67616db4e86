"""What `check_script` returns."""

from dataclasses import dataclass, field
from typing import Literal

ScriptVerdict = Literal["passed", "affected", "failed", "no verdict"]


@dataclass(frozen=True, kw_only=True)
class ScriptFinding:
    """One fault or warning that was found in a script."""

    check: str
    """The check that found it, such as "gradient"."""
    signature: tuple[str, ...]
    """The names of its causes, such as ("clipped_while_scaled",)."""
    text: str
    step: int | None
    """The step on which it showed, counted from 1, or None if it concerns the whole run."""
    parameter: str | None
    known_issues: tuple[str, ...]
    """The ids of the known issues that explain it."""


@dataclass(frozen=True, kw_only=True)
class ScriptResult:
    """The verdict on a script."""

    exit_code: int
    """The exit code of `halfcheck run`: 0 for "passed" and "affected", 1 for "failed", and 5 for "no verdict"."""
    verdict: ScriptVerdict
    """A script is "affected" if it has findings, and the caller's known issues accept them all."""
    findings: tuple[ScriptFinding, ...]
    warnings: tuple[ScriptFinding, ...] = ()
    """What is legal and seldom meant. With `strict`, a script that has any has "failed"."""
    not_judged: tuple[str, ...]
    """The entries that `text` lists under "Not judged"."""
    text: str = field(repr=False)
    """What `halfcheck run` prints after the script's own output."""

    def assert_ok(self) -> None:
        """Raise an `AssertionError` with `text`, unless the exit code is 0."""
        __tracebackhide__ = True  # pytest then points at the caller's line
        if self.exit_code != 0:
            raise AssertionError(self.text)
