"""What `diff_runs` returns."""

from dataclasses import dataclass, field
from typing import Literal

AGREE, DIFFER, NOT_COMPARABLE = 0, 1, 5


@dataclass(frozen=True, kw_only=True)
class DiffResult:
    """The comparison of two runs of a script."""

    exit_code: int
    """The exit code of `halfcheck diff`: 0 for "agree", 1 for "differ", and 5 for "not comparable"."""
    verdict: Literal["agree", "differ", "not comparable"]
    step: int | None = None
    """The first step on which the runs differ, counted from 1 in the run that has come further."""
    stage: str | None = None
    """The first stage of that step in which they differ, such as "data" or "learning rate"."""
    cause: str | None = None
    """The name of the cause, such as "mean_of_means", or of the reason why the runs cannot be compared."""
    weights: tuple[str, ...] = ()
    """The weights that differ, by their names in the first run."""
    size: float | None = None
    """The difference as a share of the larger side, where the stage has one."""
    bit_for_bit: bool = False
    """The runs agree, and every step left them with the very same weights."""
    sensitivity: float | None = None
    """The smallest wrong factor on the gradient, less 1, that the first step which agreed would have shown."""
    text: str = field(repr=False)
    """What `halfcheck diff` prints."""

    def assert_ok(self) -> None:
        """Raise an `AssertionError` with `text`, unless the runs agree."""
        __tracebackhide__ = True  # pytest then points at the caller's line
        if self.exit_code != AGREE:
            raise AssertionError(self.text)
