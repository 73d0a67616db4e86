"""The content of report.json. It holds no times, so equal runs give equal reports under any launcher."""

import importlib.metadata
import platform
from typing import Any

from halfcheck.issues.matching import Issue
from halfcheck.report.outcome import Outcome

KIND, VERSION = "halfcheck-report", 1
Report = dict[str, Any]


def own_versions() -> dict[str, str]:
    return {"halfcheck": importlib.metadata.version("halfcheck"), "python": platform.python_version()}


def build(
    environment: dict[str, Any],
    strategies: dict[str, dict[str, Any]],
    cases: list[Outcome],
    issues: list[Issue],
    exit_code: int,
) -> Report:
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
        "environment": environment,
        "strategies": strategies,
        "known_issues": advice,
        "cases": sorted(cases, key=lambda case: case["id"]),
    }
