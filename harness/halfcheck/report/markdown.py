"""`python -m halfcheck.report.markdown REPORT...` prints a job summary for a CI service."""

import argparse
import re
import sys
from collections.abc import Iterable, Iterator

from halfcheck.errors import BadInput
from halfcheck.report import effects, faults, files, gaps, overview, pairs
from halfcheck.report.document import Report
from halfcheck.report.outcome import open_warnings

MOST_BYTES = 60_000  # fits a GitHub comment as well as a job summary
SHOWN = 15  # items in a list
MOST_ROWS = 60
CELLS = {"passed": "ok", "known": "known", "failed": "**FAIL**"}
CUT = "\nThe rest is left out; see report.html.\n"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m halfcheck.report.markdown", description="Print a Markdown summary of reports."
    )
    parser.add_argument("reports", metavar="REPORT", nargs="+", help="a report.json, or its folder")
    reports: list[tuple[str, Report | BadInput]] = []
    for path in parser.parse_args(arguments).reports:
        try:
            reports.append((path, files.read(path)))
        except BadInput as error:  # a job that died leaves no report, and the others still count
            print(f"ERROR: {error}", file=sys.stderr)
            reports.append((path, error))
    sys.stdout.write(summary(reports))
    return 4 if any(isinstance(each, BadInput) for _, each in reports) else 0


def summary(reports: Iterable[tuple[str, Report | BadInput]]) -> str:
    """Return the Markdown for these reports, each given under its name."""
    headlines, details = ["## halfcheck", ""], []
    for name, report in reports:
        if isinstance(report, BadInput):
            headlines.append(f"- {escape(name)}: **Unreadable: {escape(str(report))}**")
            continue
        headlines.append(f"- {escape(name)}: **{overview.headline(report)[1]}**")
        details += ["", f"### {escape(name)}", *_details(report)]
    text = "\n".join([*headlines, *details, ""])
    if len(text) <= MOST_BYTES:
        return text
    last_break = text.rindex("\n", 0, MOST_BYTES - len(CUT))
    return text[: last_break + 1] + CUT


def escape(text: str, longest: int = faults.LONGEST) -> str:
    """Return the text as one line of ASCII with no markup in it."""
    plain = re.sub(r"[\\`*_\[\]<>|&~#$!@]|:(?=\S)|(?<=www)\.", r"\\\g<0>", faults.line(text, longest).strip())
    return plain.encode("ascii", "xmlcharrefreplace").decode()


def _details(report: Report) -> Iterator[str]:
    environment, cases = report["environment"], report["cases"]
    facts = environment["versions"] | {key: environment[key] for key in ("hardware", "ranks", "seed", "workload")}
    yield ""
    yield escape(", ".join(f"{name} {value}" for name, value in facts.items() if value is not None))
    groups = faults.grouped(fault for case in cases if case["status"] == "failed" for fault in faults.of(case))
    yield from _list("Failures", [_counted(f"{each[0].case}: {each[0].text}", len(each)) for each in groups])
    smallest = [f"{escape(sentence)} Repeat it with: {escape(command)}" for sentence, command in pairs.faults(report)]
    yield from _list("The fewest values that fail", smallest)
    warnings = [each["text"] for case in cases for each in open_warnings(case)]
    yield from _list("Warnings", [escape(text, 2 * faults.LONGEST) for text in warnings])
    known = effects.of(report)
    if known:
        yield from ("", "**Affected by known issues**")
    for effect in known[:SHOWN]:
        yield from ("", f"- **{escape(effect['id'])}**: {escape(effect['description'])}")
        yield from (f"  - {label}: {escape(text)}" for label, text in effect["facts"].items())
    if len(known) > SHOWN:
        yield from ("", f"And {len(known) - SHOWN:,} more.")
    yield from _table(report)
    yield from _list("Known issues that look fixed", [*map(escape, effects.looking_fixed(report))])
    yield from _list("Lost to rounding", [*map(escape, overview.lost_to_rounding(report))])
    yield from _list("Not tested", [escape(gap, 2 * faults.LONGEST) for gap in gaps.of(report)])


def _table(report: Report) -> Iterator[str]:
    table = overview.table(report)
    rows = [row for row in table["rows"] if set(row["checks"].values()) - {"passed"}]
    rows.sort(key=lambda row: "failed" not in row["checks"].values())
    if rows:
        yield from ("", f"| strategy | | {' | '.join(map(escape, table['columns']))} |")
        yield "|---" * (2 + len(table["columns"])) + "|"
    for row in rows[:MOST_ROWS]:
        cells = [CELLS.get(row["checks"].get(check), "-") for check in table["columns"]]
        yield f"| {' | '.join([escape(row['strategy']), escape(row['precision']), *cells])} |"
    if len(rows) > MOST_ROWS:
        yield from ("", f"And {len(rows) - MOST_ROWS} more rows.")
    clean = [row for row in table["rows"] if set(row["checks"].values()) == {"passed"}]
    if clean:
        names = ", ".join(escape(f"{row['strategy']} {row['precision']}") for row in clean[:MOST_ROWS])
        if len(clean) > MOST_ROWS:
            names += ", ..."
        yield from ("", f"No finding in: {names}")


def _counted(text: str, count: int) -> str:
    return f"{faults.counted(count, 'case')}: {escape(text)}"


def _list(title: str, items: list[str]) -> Iterator[str]:
    if items:
        yield from ("", f"**{title}**", "", *(f"- {item}" for item in items[:SHOWN]))
    if len(items) > SHOWN:
        yield f"- and {len(items) - SHOWN:,} more"


if __name__ == "__main__":
    sys.exit(main())
