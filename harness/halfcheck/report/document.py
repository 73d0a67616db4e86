"""The content of report.json. It holds no times, so equal runs give equal reports under any launcher."""

import importlib.metadata
import platform
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from halfcheck.session.declaration import Declaration
from halfcheck.session.outcome import Outcome

KIND, VERSION = "halfcheck-report", 1
Report = dict[str, Any]


def versions(declarations: Iterable[Declaration]) -> dict[str, str]:
    found = {"halfcheck": importlib.metadata.version("halfcheck"), "python": platform.python_version()}
    return found | {name: version for each in declarations for name, version in each.versions.items()}


def build(environment: dict[str, Any], declarations: list[Declaration], cases: list[Outcome], exit_code: int) -> Report:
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
    return {
        "format": KIND,
        "version": VERSION,
        "exit_code": exit_code,
        "environment": environment | {"versions": versions(declarations)},
        "strategies": strategies,
        "cases": sorted(cases, key=lambda case: case["id"]),
    }
