"""What a stage returns when two runs part ways in it."""

from dataclasses import dataclass
from typing import Literal

from halfcheck.diff import gaps
from halfcheck.diff.gaps import Gap
from halfcheck.report.faults import percent
from halfcheck.words import some

DiffStage = Literal[
    "start", "data", "random numbers", "loss", "gradient", "clipping", "learning rate", "optimizer state", "update"
]


@dataclass(frozen=True)
class Parting:
    """The place at which two runs part ways, and why."""

    stage: DiffStage
    cause: str
    """A name from the table in docs/diff.md."""
    message: str
    weights: tuple[str, ...] = ()
    size: float | None = None
    """The difference, as a share of the larger of the two sides."""


@dataclass(frozen=True)
class Obstacle:
    """Why two runs cannot be compared from some step on, and what to change. It is no difference between them."""

    cause: str
    message: str


def of_gaps(stage: DiffStage, cause: str, message: str, found: list[Gap]) -> Parting:
    """Return a parting that names the weights whose gaps are beyond rounding."""
    wrong = gaps.beyond(found)
    return Parting(stage, cause, message, tuple(gap.name for gap in wrong), gaps.total_share(wrong) if wrong else None)


def describe(found: list[Gap]) -> str:
    """Return words such as "by 12% in a, b and 3 more, where up to 0.5% could be rounding"."""
    wrong = gaps.beyond(found)
    names = some(gap.name for gap in wrong)
    where = f"all {len(found)} weights, most plainly {wrong[0].name}" if len(wrong) == len(found) > 3 else names
    explained = sum(gap.allowed**2 for gap in wrong) ** 0.5 / sum(gap.norm**2 for gap in wrong) ** 0.5
    return f"by {percent(gaps.total_share(wrong))} in {where}, where up to {percent(explained)} could be rounding"
