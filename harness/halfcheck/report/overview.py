"""Sums up a report in a headline and a table, for the terminal, the page and the Markdown summary."""

from collections import Counter, defaultdict
from statistics import median_low
from typing import Any

from halfcheck.judge.verdict import CHECKS
from halfcheck.report import pairs
from halfcheck.report.document import Report
from halfcheck.report.faults import percent
from halfcheck.report.outcome import Outcome

RESULTS = ("passed", "known", "failed")  # from best to worst
COUNTED = {"failed": "failed", "known": "with known issues", "skipped": "skipped", "passed": "passed"}
ENDINGS = {
    2: "was interrupted",
    3: "hit an internal error",
    4: "was given bad input",
    5: "selected no case",
}


def why_incomplete(report: Report) -> str | None:
    """Say why the cases of this report do not tell the whole story, if they do not."""
    code, statuses = report["exit_code"], {case["status"] for case in report["cases"]}
    if statuses == {"skipped"} and code in (0, 5):
        return "no case gave a verdict"
    if code not in (0, 1):
        return f"the run {ENDINGS.get(code, 'ended abnormally')} (exit code {code})"
    if statuses <= {"skipped"}:
        return "no case ran"
    if code == 1 and "failed" not in statuses:
        return "the run failed outside its cases (exit code 1)"
    return None


def headline(report: Report) -> tuple[str, str]:
    """Return one of "passed", "affected", "failed" and "incomplete", and a sentence."""
    counts = Counter(case["status"] for case in report["cases"])
    tally = ", ".join(f"{counts[status]:,} {words}" for status, words in COUNTED.items() if counts[status])
    if report.get("pairs"):
        tally += f"; {pairs.share(report['pairs'])}"
    if why := why_incomplete(report):
        return "incomplete", f"Incomplete: {why}; {tally}" if tally else f"Incomplete: {why}"
    if counts["failed"]:
        state = "failed"
    elif counts["known"]:
        state = "affected"
    else:
        state = "passed"
    return state, f"{state.capitalize()}: {tally}"


def checks(case: Outcome) -> dict[str, str]:
    """Return the result of each check in a case. A failure that no check found counts against `run`."""
    return case["checks"] | ({"run": "failed"} if case["status"] == "failed" and case["reason"] else {})


def table(report: Report) -> dict[str, Any]:
    """Return, for each strategy and precision, the worst result of each check and the worst sensitivity."""
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for case in report["cases"]:
        strategy, precision = case["strategy"], case["precision"]
        key = (strategy, precision)
        row = rows.setdefault(key, {"strategy": strategy, "precision": precision, "checks": {}, "sensitivity": None})
        for check, result in checks(case).items():
            row["checks"][check] = max(row["checks"].get(check, result), result, key=RESULTS.index)
        if case["sensitivity"] is not None:
            row["sensitivity"] = max(row["sensitivity"] or 0, case["sensitivity"])
        if worst := case.get("worst_tensor"):
            worst = worst | {"scenario": case["scenario"]}
            row["worst_tensor"] = max(row.get("worst_tensor", worst), worst, key=lambda each: each["sensitivity"])
        row["not_judged"] = sorted({*row.get("not_judged", ()), *case["not_judged"]})
    columns = dict.fromkeys([*CHECKS, *(check for row in rows.values() for check in row["checks"])])
    return {"columns": list(columns), "rows": [rows[key] for key in sorted(rows)]}


def lost_to_rounding(report: Report) -> list[str]:
    """Return a sentence for each strategy and precision without masters, on the updates that rounding lost."""
    shares = defaultdict(list)
    for case in report["cases"]:
        if case.get("swallowed") is not None:
            shares[case["strategy"], case["precision"]].append((case["swallowed"], case["scenario"]))
    return [
        f"{strategy} {precision} has no masters: rounding swallowed {percent(median_low(each)[0])} of the updates "
        f"in the median case, and {percent(max(each)[0])} in {max(each)[1]}"
        for (strategy, precision), each in sorted(shares.items())
    ]
