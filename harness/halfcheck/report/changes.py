"""Finds what differs between two reports: in their cases, and in their setup."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from halfcheck.report import faults, overview
from halfcheck.report.document import Report
from halfcheck.report.faults import Fault
from halfcheck.report.outcome import Outcome
from halfcheck.report.pairs import NOT_RUN

SETTINGS = ("device", "hardware", "ranks", "seed", "workload")


@dataclass
class Changes:
    broke: list[Fault] = field(default_factory=list)
    fixed: list[Fault] = field(default_factory=list)
    """The faults that are gone, as the old report has them."""
    still_failing: list[Fault] = field(default_factory=list)
    gone: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The cases that no longer ran, by cause."""
    new: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The cases that did not run before, by status."""

    @property
    def regressed(self) -> bool:
        return bool(self.broke or self.gone)


def cases(old: Report, new: Report) -> Changes:
    changes = Changes()
    before = {case["id"]: case for case in old["cases"] if case["status"] != "skipped"}
    after = {case["id"]: case for case in new["cases"]}
    whole = {(row["strategy"], row["precision"]) for row in new.get("pairs", ()) if NOT_RUN not in row["not_judged"]}
    for name, was in before.items():
        if name not in after:
            # A release with other features covers its pairs with other combinations.
            if "factors" in was and (was["strategy"], was["precision"]) in whole:
                continue
            changes.gone[_why_missing(was, new)].append(name)
        elif after[name]["status"] == "skipped":
            changes.gone[f"skipped: {faults.short_reason(after[name]['reason'] or '')}"].append(name)
    for name, now in after.items():
        if now["status"] == "skipped":
            continue
        if name not in before:
            changes.new[now["status"]].append(name)
            changes.broke += faults.of(now)
            continue
        broke = _broke(before[name], now)
        changes.broke += broke
        changes.fixed += _fixed(before[name], now)
        if now["status"] == "failed" and not broke:
            changes.still_failing += faults.of(now)
    return changes


def _broke(was: Outcome, now: Outcome) -> list[Fault]:
    found = faults.of(now)
    earlier = faults.of(was)
    unlisted = [fault for fault in earlier if not fault.known]

    def is_new(fault: Fault) -> bool:
        if not fault.known:
            return all(each.check != fault.check for each in unlisted)
        if any(each.kind == fault.kind for each in unlisted):  # it was there, and has since been listed
            return False
        return bool(fault.known.keys() - was["known"].keys()) or all(each.check != fault.check for each in earlier)

    new = [fault for fault in found if is_new(fault)]
    if not new and now["status"] == "failed" and was["status"] != "failed":
        return found  # under --runxfail a case fails with no new fault
    return new


def _fixed(was: Outcome, now: Outcome) -> list[Fault]:
    """Return the faults that are gone. One that a crash or another failure of its check hides does not count."""
    results = overview.checks(now)
    if results.get("run", "passed") != "passed":
        return []
    kinds = {fault.kind for fault in faults.of(now)}

    def is_fixed(fault: Fault) -> bool:
        if fault.check == "run" or results.get(fault.check) == "passed":
            return True
        return (
            results.get(fault.check) == "known"
            and fault.kind not in kinds
            and not (fault.known and fault.known.keys() <= now["known"].keys())
        )

    return [fault for fault in faults.of(was) if is_fixed(fault)]


def _why_missing(case: Outcome, new: Report) -> str:
    strategy = case["strategy"]
    if strategy in new["environment"]["not_installed"]:
        return f"{strategy} is not installed"
    if strategy not in new["strategies"]:
        return f"{strategy} was not in the run"
    for why, left in new["strategies"][strategy]["refusals"].items():
        if f"{case['scenario']}-{case['precision']}" in left:
            return f"left out by {strategy}: {why}"
    return "not in the new report"


def setup(old: Report, new: Report) -> Iterator[str]:
    """Yield the versions, settings and declared policies that differ, each as `name: old -> new`."""
    before, after = old["environment"], new["environment"]
    yield from _differences("", before["versions"], after["versions"])
    yield from _differences("", {key: before[key] for key in SETTINGS}, {key: after[key] for key in SETTINGS})
    for name in sorted(old["strategies"].keys() & new["strategies"].keys()):
        was, now = old["strategies"][name]["policies"], new["strategies"][name]["policies"]
        for precision in sorted(was.keys() & now.keys()):
            yield from _differences(f"{name} {precision} policy ", was[precision], now[precision])


def _differences(prefix: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for key in old | new:
        was, now = old.get(key), new.get(key)
        if isinstance(was, dict) and isinstance(now, dict):
            yield from _differences(f"{prefix}{key}.", was, now)
        elif was != now:
            yield f"{prefix}{key}: {_shown(was)} -> {_shown(now)}"


def _shown(value: Any) -> str:
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value)
