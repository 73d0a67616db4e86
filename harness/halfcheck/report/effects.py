"""Describes what each known issue did to a run, and what to do about it, once for all of its findings."""

from typing import TypedDict

from halfcheck.report.document import Report
from halfcheck.report.faults import counted, line
from halfcheck.report.outcome import Outcome, StoredFinding
from halfcheck.words import some


class Effect(TypedDict):
    id: str
    description: str
    facts: dict[str, str]
    """A sentence for each label, such as "Workaround"."""


def of(report: Report) -> list[Effect]:
    """Return the issues that showed, those with the most findings first."""
    counts = {name: 0 for case in report["cases"] for name in case["known"]}
    for case in report["cases"]:
        for name in case["known"]:
            counts[name] += len({finding.get("step") for finding in _findings(case, name)})
    return [_effect(report, name) for name in sorted(counts, key=lambda name: (-counts[name], name))]


def looking_fixed(report: Report) -> list[str]:
    """Return the issues that showed nowhere, though some case should have shown them."""
    due = {name for case in report["cases"] for name in case["looks_fixed"]}
    return sorted(due.difference(*(case["known"] for case in report["cases"])))


def _effect(report: Report, name: str) -> Effect:
    cases = [case for case in report["cases"] if name in case["known"]]
    rows = {(case["strategy"], case["precision"]) for case in cases}
    tried = sum(
        (case["strategy"], case["precision"]) in rows and case["status"] != "skipped" for case in report["cases"]
    )
    found = [(case["id"], finding) for case in cases for finding in _findings(case, name)]
    # Where two faults multiply, the figure belongs to neither.
    alone = [(case, finding) for case, finding in found if len(set(finding["known"])) == 1] or found
    facts = {
        "Where": some(sorted({case["strategy"] for case in cases}), 4),
        "How often": f"in {len(cases):,} of {counted(tried, 'case')}{_steps(cases, name)}",
    }
    ratios = [ratio for _, each in alone if each.get("parameter") and (ratio := each.get("ratio")) is not None]
    if ratios:
        ends = " to ".join(dict.fromkeys(f"{ratio:.2g}" for ratio in (min(ratios), max(ratios))))
        joint = "" if len(set(alone[0][1]["known"])) == 1 else ", together with another known issue"
        facts["How much"] = f"{ends} {'times' if max(ratios) > 1 else 'of'} the true gradient is applied{joint}"
    if alone:
        case, finding = alone[0]
        facts["Example" if ratios else "How much"] = f"{line(finding['text'].splitlines()[0])}, in {case}"
    advice = report.get("known_issues", {}).get(name, {})
    facts["Workaround"] = advice.get("workaround") or "none is recorded"
    releases = advice.get("free_in")
    facts["Free of it"] = f"{advice['package']} {', '.join(releases)}" if releases else "no release that is known"
    return {"id": name, "description": cases[0]["known"][name], "facts": facts}


def _findings(case: Outcome, name: str) -> list[StoredFinding]:
    return [finding for finding in case["findings"] if name in finding["known"] and finding["text"]]


def _steps(cases: list[Outcome], name: str) -> str:
    """Say on how many of the steps of these cases the issue showed."""
    hit = {(case["id"], finding.get("step")) for case in cases for finding in _findings(case, name)}
    steps = {(case, step) for case, step in hit if step}
    if any(step == 0 for _, step in hit):
        return ", from the start"
    if not steps:
        return ", where it ends the run" if hit else ""
    judged = 0
    for series in (case["series"] for case in cases):
        points = zip(series.get("budget_used", ()), series.get("skipped", ()), strict=False)
        judged += sum(used is not None or bool(skipped) for used, skipped in points)
    return f", and there on {len(steps):,} of {counted(max(judged, len(steps)), 'judged step')}"
