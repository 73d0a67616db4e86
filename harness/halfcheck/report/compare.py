"""The command `halfcheck compare OLD NEW`, which prints what changed between two reports."""

import argparse
import sys
from collections.abc import Iterator

from halfcheck.report import changes, faults, files, overview
from halfcheck.report.document import Report
from halfcheck.report.faults import Fault

SHOWN = 3  # cases under one heading


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "halfcheck compare",
        description="Tell what changed between two reports.",
        epilog="Exits 1 if a case broke or no longer ran, 4 if a report cannot be read, and otherwise 0.",
    )
    parser.add_argument("old", metavar="OLD", help="the earlier report.json, or its folder")
    parser.add_argument("new", metavar="NEW", help="the later one")
    parser.add_argument("-v", "--verbose", action="store_true", help=f"list every case, not {SHOWN} of a kind")
    options = parser.parse_args(arguments)
    old, new = files.read(options.old), files.read(options.new)
    found = changes.cases(old, new)
    encoding = sys.stdout.encoding or "utf-8"
    for line in _lines(old, new, found, None if options.verbose else SHOWN):
        print(faults.line(line, 1000).encode(encoding, "backslashreplace").decode(encoding))
    return int(found.regressed)


def _lines(old: Report, new: Report, found: changes.Changes, shown: int | None) -> Iterator[str]:
    yield f"old: {overview.headline(old)[1]}"
    yield f"new: {overview.headline(new)[1]}"
    yield ""
    if setup := list(changes.setup(old, new)):
        yield "Changed setup"
        yield from (f"  {line}" for line in setup)
    else:
        yield "Versions, settings and policies are the same"
    sections = [
        ("broke", _count(found.broke), _faults(found.broke, shown)),
        ("no longer ran", sum(map(len, found.gone.values())), _names(found.gone, shown)),
        ("fixed", _count(found.fixed), _faults(found.fixed, shown)),
        ("still failing", _count(found.still_failing), _faults(found.still_failing, shown)),
        ("new", sum(map(len, found.new.values())), _names(found.new, shown)),
    ]
    for title, count, lines in sections:
        if count:
            yield from ("", f"{title.capitalize()}: {_cases(count)}", *lines)
    yield ""
    for name, report in (("old", old), ("new", new)):
        if why := overview.why_incomplete(report):
            yield f"warning: the {name} report is incomplete: {why}"
    tally = ", ".join(f"{count:,} {title}" for title, count, _ in sections if count)
    verdict = "REGRESSION" if found.regressed else "No regression"
    yield f"{verdict}: {tally}" if tally else verdict


def _faults(found: list[Fault], shown: int | None) -> Iterator[str]:
    described: set[str] = set()
    for group in faults.grouped(found):
        first = group[0]
        signature = f" [{' + '.join(first.signature)}]" if first.signature else ""
        yield f"  {first.check}{signature}, in {_cases(len(group))}"
        for name, description in first.known.items():
            yield f"    known issue {name}" + ("" if name in described else f": {description}")
            described.add(name)
        yield from _some([f"{fault.case}: {fault.text}" for fault in group], shown)


def _names(groups: dict[str, list[str]], shown: int | None) -> Iterator[str]:
    for title, names in groups.items():
        yield f"  {title}: {_cases(len(names))}"
        yield from _some(names, shown)


def _some(lines: list[str], shown: int | None) -> Iterator[str]:
    yield from (f"    {line}" for line in lines[:shown])
    if shown is not None and len(lines) > shown:
        yield f"    and {len(lines) - shown:,} more; -v lists them"


def _count(found: list[Fault]) -> int:
    return len({fault.case for fault in found})


def _cases(count: int) -> str:
    return faults.counted(count, "case")
