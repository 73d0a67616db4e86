"""The content of report.json. It holds no times, so equal runs give equal reports under any launcher."""

import importlib.metadata
import platform
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from halfcheck.issues.matching import Issue
from halfcheck.report.outcome import Outcome
from halfcheck.suite.declaration import Declaration

KIND, VERSION = "halfcheck-report", 1
Report = dict[str, Any]


def versions(declarations: Iterable[Declaration]) -> dict[str, str]:
    found = {"halfcheck": importlib.metadata.version("halfcheck"), "python": platform.python_version()}
    return found | {name: version for each in declarations for name, version in each.versions.items()}


def build(
    environment: dict[str, Any],
    declarations: list[Declaration],
    cases: list[Outcome],
    issues: list[Issue],
    exit_code: int,
) -> Report:
    strategies = {
        each.source.name: {
            "policies": {
                precision: asdict(policy) | {"features": sorted(policy.features)}
                for precision, policy in each.policies.items()
            },
            "shims": each.shims,
            "notes": each.notes,
            "refusals": each.refusals,
        }
        for each in declarations
    }
    shown = {name for case in cases for name in case["known"]}
    advice = {
        issue.id: {"package": issue.package, "workaround": issue.workaround, "free_in": issue.free_in}
        for issue in sorted(issues, key=lambda issue: (issue.id, bool(issue.workaround)))  # entries may share an id
        if issue.id in shown
    }
    return {
        "format": KIND,
        "version": VERSION,
        "exit_code": exit_code,
        "environment": environment | {"versions": versions(declarations)},
        "strategies": strategies,
        "known_issues": advice,
        "cases": sorted(cases, key=lambda case: case["id"]),
    }
