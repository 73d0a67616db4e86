"""Sets a verdict against the known issues. The result is plain data, as it stands in report.json."""

import math
from dataclasses import asdict
from typing import Any

from halfcheck.case import Case
from halfcheck.judge.verdict import CHECKS, Verdict
from halfcheck.known_issues import Issue, explain

Outcome = dict[str, Any]
DIGITS = 6  # in the figures of a report, which keeps it small


def blank(case: Case, status: str) -> Outcome:
    return {
        "id": case.id,
        "scenario": case.scenario.name,
        "strategy": case.strategy,
        "precision": case.precision,
        "about": case.scenario.about,
        "status": status,
        "reason": None,
        "command": None,
        "checks": {},
        "findings": [],
        "known": {},
        "looks_fixed": [],
        "sensitivity": None,
        "not_judged": [],
        "notes": [],
        "layers": [],
        "series": {},
    }


def settle(case: Case, verdict: Verdict, issues: list[Issue], versions: dict[str, str], device: str) -> Outcome:
    outcome = blank(case, "passed")
    issues = [issue for issue in issues if issue.applies(case, versions)]
    checks = {check: "passed" for check in CHECKS if check in verdict.ran}
    for finding in verdict.findings:
        known = explain(finding, issues)
        outcome["findings"].append(asdict(finding) | {"text": str(finding), "known": [issue.id for issue in known]})
        outcome["known"] |= {issue.id: issue.description for issue in known}
        checks[finding.check] = "known" if known and checks.get(finding.check) != "failed" else "failed"
    failed = "failed" in checks.values()
    for issue in issues:
        if issue.is_due(case) and issue.id not in outcome["known"] and not failed:
            if issue.is_confirmed(versions, device):
                where = f"{issue.package} {versions[issue.package]} on {device}"
                outcome["reason"] = f"the known issue {issue.id} is confirmed for {where}, and did not show"
            else:
                outcome["looks_fixed"].append(issue.id)
    columns = [asdict(point) for point in verdict.points]
    outcome.update(
        status="failed" if failed or outcome["reason"] else "known" if outcome["known"] else "passed",
        checks=checks,
        sensitivity=verdict.sensitivity,
        not_judged=verdict.not_judged,
        notes=verdict.notes,
        layers=[asdict(layer) for layer in verdict.layers],
        series={key: [column[key] for column in columns] for key in (columns[0] if columns else ())},
    )
    return _plain(outcome)


def _plain(value: Any) -> Any:
    """As JSON can hold it: a number that is not finite becomes null."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return (value if value.is_integer() else float(f"{value:.{DIGITS}g}")) if math.isfinite(value) else None
    return value
