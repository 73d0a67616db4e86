"""What a report must hold for its readers to work. Other keys are let through: a release may add some."""

from collections import Counter
from typing import Any, Literal, TypedDict

import msgspec

from halfcheck.report.document import Report
from halfcheck.session.outcome import Outcome


class Environment(TypedDict):
    device: str
    hardware: str
    ranks: int
    seed: int
    workload: str | None
    notes: list[str]
    not_installed: list[str]
    versions: dict[str, str]


class Strategy(TypedDict):
    policies: dict[str, dict[str, Any]]
    shims: list[str]
    notes: list[str]
    refusals: dict[str, list[str]]


class Format1(TypedDict):
    version: Literal[1]
    exit_code: int
    environment: Environment
    strategies: dict[str, Strategy]
    cases: list[Outcome]


def flaw(report: Report) -> str | None:
    """Return the first thing that is wrong with the report, if anything is."""
    try:
        msgspec.convert(report, Format1)
    except msgspec.ValidationError as error:
        return str(error)
    counts = Counter(case["id"] for case in report["cases"])
    return next((f"the case {name!r} is there {count} times" for name, count in counts.items() if count > 1), None)
