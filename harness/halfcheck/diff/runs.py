"""The two runs that are compared, as their reports describe them."""

import os
from dataclasses import dataclass
from pathlib import Path

from halfcheck.report import files, fingerprint
from halfcheck.report.document import Report
from halfcheck.report.fingerprint import Fingerprint, StoredStep, WeightStep


@dataclass(frozen=True)
class ReportedRun:
    """One run. Messages call it by its label."""

    label: str
    report: Report
    fingerprint: Fingerprint

    @property
    def steps(self) -> list[StoredStep]:
        return self.fingerprint.steps


@dataclass(frozen=True)
class RunStep:
    """One step of one run."""

    run: ReportedRun
    index: int

    @property
    def label(self) -> str:
        return self.run.label

    @property
    def step(self) -> StoredStep:
        return self.run.steps[self.index]

    @property
    def weights(self) -> dict[str, WeightStep]:
        return self.step.weights

    @property
    def micro_batches(self) -> int:
        return max(1, len(self.step.passes) // self.step.ranks)


def load(one: Path, two: Path) -> tuple[ReportedRun, ReportedRun]:
    """Read two reports, each given by its file or its folder."""
    labels = [_label(one), _label(two)]
    if labels[0] == labels[1]:
        labels = [f"`{one}`", f"`{two}`"] if one != two else ["the first run", "the second run"]
    return _read(one, labels[0]), _read(two, labels[1])


def _read(path: Path, label: str) -> ReportedRun:
    report = files.read(path, "halfcheck run --report DIR SCRIPT")
    return ReportedRun(label, report, fingerprint.read(report, str(path)))


def _label(path: Path) -> str:
    path = Path(os.path.abspath(path))
    return f"`{path.parent.name if path.name == files.JSON else path.name}`"
