"""Words what --pairs found: the share of the pairs that was judged, and the fewest values that each fault needs."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TypedDict

from halfcheck.report.document import Report
from halfcheck.report.faults import counted, line
from halfcheck.spec.factors import spelled
from halfcheck.words import some

NOT_RUN = "whose cases did not run"


class Coverage(TypedDict):
    """The pairs of one strategy in one precision, as they stand in a report."""

    strategy: str
    precision: str
    pairs: int
    """All that can go together."""
    judged: int
    not_judged: dict[str, list[str]]
    refused: dict[str, int]


def share(rows: list[Coverage]) -> str:
    """Say how many of these pairs were judged. The share is rounded down, so that 100% means all."""
    judged, pairs = sum(row["judged"] for row in rows), sum(row["pairs"] for row in rows)
    return f"{1000 * judged // max(pairs, 1) / 10:g}% of {counted(pairs, 'pair')} judged"


def shares(report: Report) -> list[str]:
    return [f"{row['strategy']} {row['precision']}: {share([row])}" for row in report.get("pairs", ())]


def gaps(report: Report) -> Iterator[str]:
    """Yield a line for each reason why some pairs were not judged."""
    left: dict[str, list[str]] = defaultdict(list)
    refused: Counter[str] = Counter()
    where: dict[str, dict[str, None]] = defaultdict(dict)
    for row in report.get("pairs", ()):
        refused.update(row["refused"])
        for reason, pairs in row["not_judged"].items():
            left[reason] += pairs
        for reason in (*row["not_judged"], *row["refused"]):
            where[reason][row["strategy"]] = None
    for reason, pairs in left.items():
        examples = some(list(dict.fromkeys(pairs)), 3)
        yield f"{counted(len(pairs), 'pair')} {reason}, in {some(list(where[reason]), 3)}: {examples}"
    for reason, count in refused.items():
        yield f"{counted(count, 'further pair')} in {some(list(where[reason]), 3)}: {reason}"


def faults(report: Report) -> Iterator[tuple[str, str]]:
    """Yield a sentence and a command for each smallest combination that fails with no known issue."""
    cases = defaultdict(list)
    for case in report["cases"]:
        for fault in case.get("shrunk", ()):
            if not fault["known"]:
                cases[case["strategy"], case["precision"], spelled(fault["factors"])].append(fault)
    for (strategy, precision, values), found in cases.items():
        text = line(found[0]["text"].partition("\n")[0])
        if not found[0].get("repeats", True):
            text += ". It passed when it ran again, as a race would, so it may need fewer values"
        if near := found[0].get("near"):
            text += f". It has the factors of {some(near)}, so it may be another effect of that known issue"
        yield f"{values}, in {counted(len(found), 'case')} of {strategy} {precision}: {text}", found[0]["command"]
