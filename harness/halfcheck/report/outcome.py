"""Sets a verdict against the known issues. The result is plain data, as it stands in report.json."""

import math
from dataclasses import asdict
from typing import Any, Literal, NotRequired, TypedDict

from halfcheck.issues.matching import Issue, explain
from halfcheck.issues.traits import RunTraits
from halfcheck.judge.verdict import CHECKS, Finding, Verdict

DIGITS = 6  # in the figures of a report, which keeps it small
BLIND = "no update was large enough to tell a stack that trains from one that does not"
Status = Literal["passed", "known", "failed", "skipped"]
CheckResult = Literal["passed", "known", "failed"]


class StoredFinding(TypedDict):
    """The keys of a finding that readers rely on. The other fields of `Finding` stand beside them."""

    check: str
    signature: list[str]
    text: str
    known: list[str]
    step: NotRequired[int | None]
    parameter: NotRequired[str | None]
    ratio: NotRequired[float | None]
    accepted: NotRequired[bool]
    """In a script's report, whether one of the user's own known issues excuses the finding."""


class StoredLayer(TypedDict):
    name: str
    weight_flushed: float | None
    output_flushed: float | None
    headroom_bits: float | None


class StoredTensor(TypedDict):
    name: str
    sensitivity: float


class StoredRounding(TypedDict):
    whole: float
    worst: float
    worst_tensor: str
    is_pinned: bool


class Shrunk(TypedDict):
    """The fewest values with which a fault of a combination still shows."""

    factors: list[str]
    known: list[str]
    near: NotRequired[list[str]]
    """The known issues whose factors it has, but which do not explain it."""
    repeats: NotRequired[bool]
    """False if these values failed once, and passed when they ran again."""
    text: str
    command: str


class Outcome(TypedDict):
    """One case of a report. docs/reports.md gives the meaning of each key."""

    id: str
    scenario: str
    strategy: str
    precision: str
    about: str
    status: Status
    reason: str | None
    command: str | None
    checks: dict[str, CheckResult]
    findings: list[StoredFinding]
    warnings: NotRequired[list[StoredFinding]]
    known: dict[str, str]
    looks_fixed: list[str]
    sensitivity: float | None
    worst_tensor: NotRequired[StoredTensor | None]
    rounding: NotRequired[StoredRounding]
    swallowed: NotRequired[float | None]
    not_judged: list[str]
    not_tested: NotRequired[list[str]]
    notes: list[str]
    layers: list[StoredLayer]
    series: dict[str, list[Any]]
    factors: NotRequired[list[str]]
    cut_short: NotRequired[bool]
    shrunk: NotRequired[list[Shrunk]]
    judged: NotRequired[list[list[str]]]


def blank(run: RunTraits, status: Status) -> Outcome:
    outcome: Outcome = {
        "id": run.id,
        "scenario": run.scenario,
        "strategy": run.strategy,
        "precision": run.precision,
        "about": run.about,
        "status": status,
        "reason": None,
        "command": None,
        "checks": {},
        "findings": [],
        "known": {},
        "looks_fixed": [],
        "sensitivity": None,
        "worst_tensor": None,
        "swallowed": None,
        "not_judged": [],
        "not_tested": [],
        "notes": [],
        "layers": [],
        "series": {},
    }
    if run.factors is not None:
        outcome["factors"] = list(run.factors)
    return outcome


def settle(run: RunTraits, verdict: Verdict, issues: list[Issue], device: str) -> Outcome:
    """Return the outcome of a case or a script, given the known issues that apply to it."""
    outcome = blank(run, "passed")
    checks: dict[str, CheckResult] = {check: "passed" for check in CHECKS if check in verdict.ran}
    not_tested = list(verdict.not_tested)
    for finding in verdict.findings:
        known = explain(finding, issues)
        not_tested += [
            f"the gradient, since the known issue {issue.id} excuses any ratio"
            for issue in known
            if issue.excuses_any_gradient
        ]
        outcome["findings"].append(_stored(finding, known))
        outcome["known"] |= {issue.id: issue.description for issue in known}
        checks[finding.check] = "known" if known and checks.get(finding.check) != "failed" else "failed"
    if verdict.warnings:
        outcome["warnings"] = [_stored(warning, explain(warning, issues)) for warning in verdict.warnings]
    failed = "failed" in checks.values()
    for issue in issues:
        if issue.is_due(run) and issue.id not in outcome["known"] and not failed:
            if issue.is_confirmed(run.versions, device):
                where = f"{issue.package} {run.versions[issue.package]} on {device}"
                outcome["reason"] = f"the known issue {issue.id} is confirmed for {where}, and did not show"
            else:
                outcome["looks_fixed"].append(issue.id)
    status = "failed" if failed or outcome["reason"] else "known" if outcome["known"] else "passed"
    if status == "passed" and verdict.blind:
        status, outcome["reason"] = "skipped", f"no verdict: {BLIND}; raise the learning rate, or take more steps"
        checks, outcome["looks_fixed"] = {}, []
    if status == "known" and verdict.blind and any(point.budget_used is not None for point in verdict.points):
        not_tested.append(f"any update: {BLIND}")
    columns = [asdict(point) for point in verdict.points]
    figures = {
        "status": status,
        "checks": checks,
        "sensitivity": verdict.sensitivity,
        "worst_tensor": verdict.worst_tensor and asdict(verdict.worst_tensor),
        "swallowed": verdict.swallowed,
        "not_judged": verdict.not_judged,
        "not_tested": list(dict.fromkeys(not_tested)),
        "notes": verdict.notes,
        "layers": [asdict(layer) for layer in verdict.layers],
        "series": {key: [column[key] for column in columns] for key in (columns[0] if columns else ())},
    }
    if run.factors is not None:
        figures["cut_short"] = verdict.cut_short
    if verdict.rounding:
        figures["rounding"] = asdict(verdict.rounding)
    return outcome | _plain(figures)


def _stored(finding: Finding, known: list[Issue]) -> StoredFinding:
    return _plain(asdict(finding) | {"text": str(finding), "known": [issue.id for issue in known]})


def _plain(value: Any) -> Any:
    """Return the value as JSON can hold it: a number that is not finite becomes null."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return (value if value.is_integer() else float(f"{value:.{DIGITS}g}")) if math.isfinite(value) else None
    return value


def open_warnings(case: Outcome) -> list[StoredFinding]:
    """Return the warnings of a script that no known issue accepts."""
    return [warning for warning in case.get("warnings", ()) if not warning.get("accepted")]
