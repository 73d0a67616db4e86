"""How the verdict on a script reads in a terminal."""

from collections.abc import Iterator

from halfcheck.report.document import Report
from halfcheck.report.faults import counted, line, percent
from halfcheck.report.outcome import Outcome, StoredFinding
from halfcheck.report.terminal import Closing
from halfcheck.words import some


def lines(report: Report, width: int, ending: str) -> Iterator[str]:
    """`ending` is a sentence on how the script ended."""
    closing, (case,) = Closing(report, width, False), report["cases"]
    if notes := report["environment"]["notes"]:
        yield from ("", "What halfcheck saw:")
    for label, _, text in (note.partition(": ") for note in notes):
        yield from closing.wrap(text, f"  {label:14}")
    yield from closing.listed("Stated, and no fault", case["notes"])
    yield from closing.listed("Not judged", not_judged(case))
    kinds: dict[tuple[str, ...], list[StoredFinding]] = {}
    for finding in case["findings"]:
        kinds.setdefault((finding["check"], *finding["signature"]), []).append(finding)
    for first, *again in kinds.values():
        more = f" Again on {counted(len(again), 'later step')}." * bool(again)
        yield from ("", *closing.wrap(first["text"].partition("\n")[0] + more, "FAULT "))
        for name in dict.fromkeys(first["known"]):
            yield from closing.wrap(f"This is the known issue {name}. {case['known'][name]}", " " * 6)
            yield from closing.wrap(f"Workaround: {report['known_issues'][name]['workaround']}", " " * 6)
    yield from ("", *closing.wrap(ending))
    verdict, _, details = _verdict(case, len(kinds)).partition("\n")
    yield from (*map(line, details.splitlines()), *closing.wrap(verdict))


def not_judged(case: Outcome) -> list[str]:
    """Return the entries under "Not judged"."""
    entries = list(case["not_tested"])
    if case["not_judged"]:
        entries.append(f"the gradient of {some(case['not_judged'], 3)}, which is zero or lost in rounding noise")
    return entries


def _verdict(case: Outcome, faults: int) -> str:
    steps = counted(len(case["series"].get("step", ())), "step")
    if case["status"] == "failed":
        return f"Failed: {counted(faults, 'fault')} in {steps}."
    if case["status"] == "skipped":
        return f"No {(case['reason'] or '').removeprefix('no ')}"
    if case["status"] == "known":
        return f"Affected: {counted(faults, 'fault')} in {steps}, which your known issues accept."
    if case["sensitivity"] is None:
        return f"Passed: {steps} judged."
    return f"Passed: {steps} judged. A gradient that is off by {percent(case['sensitivity'])} would have shown."
