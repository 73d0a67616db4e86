"""The schema that a report must match to be read. Other keys are let through, since a release may add some."""

from collections import Counter
from typing import Literal, NotRequired, TypedDict

import msgspec

from halfcheck.report.document import Report
from halfcheck.report.outcome import Outcome
from halfcheck.report.pairs import Coverage


class Environment(TypedDict):
    device: str
    hardware: str
    ranks: int
    seed: int
    workload: str | None
    notes: list[str]
    not_installed: list[str]
    not_tested: NotRequired[list[str]]
    versions: dict[str, str]


class StoredPolicy(TypedDict, total=False):
    features: list[str]


class Advice(TypedDict):
    package: str
    workaround: str
    free_in: list[str]


class StoredStrategy(TypedDict):
    policies: dict[str, StoredPolicy]
    shims: list[str]
    notes: list[str]
    refusals: dict[str, list[str]]


class Format1(TypedDict):
    version: Literal[1]
    exit_code: int
    environment: Environment
    strategies: dict[str, StoredStrategy]
    known_issues: NotRequired[dict[str, Advice]]
    cases: list[Outcome]
    pairs: NotRequired[list[Coverage]]


def first_problem(report: Report) -> str | None:
    """Return the first thing that is wrong with the report, if anything is."""
    try:
        msgspec.convert(report, Format1)
    except msgspec.ValidationError as error:
        return str(error)
    counts = Counter(case["id"] for case in report["cases"])
    return next((f"the case {name!r} is there {count} times" for name, count in counts.items() if count > 1), None)
