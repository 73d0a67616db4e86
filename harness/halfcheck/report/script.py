"""How the verdict on a script reads in a terminal."""

from collections.abc import Iterator, Sequence

from halfcheck.report import profile_text
from halfcheck.report.document import Report
from halfcheck.report.faults import counted, line, percent
from halfcheck.report.outcome import Outcome, StoredFinding, open_warnings
from halfcheck.report.profile import Profile
from halfcheck.report.terminal import TerminalSummary
from halfcheck.words import some

# Each of these signatures is another way in which the cause of the second shows.
SAME_CAUSE = {"backoff": "growth", "advanced_on_skip": "unreported"}


def lines(
    report: Report, width: int, ending: str, warnings: Sequence[str] = (), profile: Profile | None = None
) -> Iterator[str]:
    """Yield all that is printed about a script. `ending` is a sentence on how the script ended."""
    summary = TerminalSummary(report, width, False)
    (case,) = report["cases"]
    if notes := report["environment"]["notes"]:
        yield from ("", "What halfcheck saw:")
    for label, _, text in (note.partition(": ") for note in notes):
        yield from summary.wrap(text, f"  {label:14}")
    yield from summary.listed("Stated, and no fault", case["notes"])
    yield from summary.listed("Not judged", not_judged(case))
    if profile:
        yield from profile_text.lines(profile, width)
    for warning in case.get("warnings", ()):
        yield from ("", *summary.wrap(warning["text"], "ACCEPTED " if warning.get("accepted") else "WARNING "))
    kinds = _by_cause(case["findings"])
    for sightings in kinds.values():
        yield ""
        yield from _fault(summary, report, sightings)
    for paragraph in (*warnings, ending):
        yield from ("", *summary.wrap(paragraph))
    accepted = sum(bool(sightings[0].get("accepted")) for sightings in kinds.values())
    verdict, _, details = _verdict(case, len(kinds) - accepted, accepted).partition("\n")
    if case["status"] in ("passed", "known") and case["precision"] == "fp32" and "rounding" not in case:
        verdict += " No half precision was seen: the script computed in fp32."
    fails_by_warnings = case["status"] == "failed" and len(kinds) == accepted
    if (count := len(open_warnings(case))) and not fails_by_warnings:
        verdict = f"{verdict.removesuffix('.')}. It has {counted(count, 'warning')}."
    yield from (*map(line, details.splitlines()), *summary.wrap(verdict))


def _by_cause(findings: list[StoredFinding]) -> dict[tuple[object, ...], list[StoredFinding]]:
    causes: dict[tuple[object, ...], list[StoredFinding]] = {}
    # The earliest fault is often the cause of the others, though it may be found only at the end.
    for finding in sorted(findings, key=lambda finding: finding["step"] or 0):
        names = [SAME_CAUSE.get(name, name) for name in finding["signature"]]
        causes.setdefault((*names, finding.get("accepted")), []).append(finding)
    return causes


def _fault(summary: TerminalSummary, report: Report, sightings: list[StoredFinding]) -> Iterator[str]:
    first, *again = sightings
    text = first["text"].partition("\n")[0]
    if again:
        text += f" Again on {counted(len(again), 'later step')}"
        others = dict.fromkeys(name for each in again for name in each["signature"] if name not in first["signature"])
        text += f", also as [{', '.join(others)}]." if others else "."
    label = "ACCEPTED " if first.get("accepted") else "FAULT "
    yield from summary.wrap(text, label)
    indent = " " * len(label)
    for name in dict.fromkeys(name for each in sightings for name in each["known"]):
        yield from summary.wrap(f"This is the known issue {name}. {report['cases'][0]['known'][name]}", indent)
        if workaround := report["known_issues"][name]["workaround"]:
            yield from summary.wrap(f"Workaround: {workaround}", indent)


def not_judged(case: Outcome) -> list[str]:
    """Return the entries under "Not judged"."""
    entries = list(case["not_tested"])
    if case["not_judged"]:
        entries.append(f"the gradient of {some(case['not_judged'], 3)}, which is zero or lost in rounding noise")
    return entries


def _verdict(case: Outcome, faults: int, accepted: int) -> str:
    steps = counted(len(case["series"].get("step", ())), "step")
    if case["status"] == "failed" and not faults:
        return f"Failed under --strict: {counted(len(open_warnings(case)), 'warning')} in {steps}."
    if case["status"] == "failed":
        return f"Failed: {counted(faults, 'fault')} in {steps}."
    if case["status"] == "skipped":
        return f"No {(case['reason'] or '').removeprefix('no ')}"
    if case["status"] == "known":
        return f"Affected: {counted(accepted, 'fault')} in {steps}, which your known issues accept."
    if case["sensitivity"] is None:
        return f"Passed: {steps} judged."
    return f"Passed: {steps} judged. {_closeness(case)}"


def _closeness(case: Outcome) -> str:
    """The gradient check excuses the script's own rounding, so what that costs is said beside its sensitivity."""
    smallest = percent(case["sensitivity"])
    if rounding := case.get("rounding"):
        apart = ", apart from ReLUs and their like that tip the other way" if rounding["is_pinned"] else ""
        return (
            f"Rounding puts the gradient {percent(rounding['whole'])} from that of fp32, and "
            f"{percent(rounding['worst'])} in {rounding['worst_tensor']}{apart}. "
            f"A further error of {smallest} would have shown."
        )
    if case["precision"] == "fp32":
        return f"A gradient that is off by {smallest} would have shown."
    return f"An error of {smallest} on top of the script's own rounding would have shown."
