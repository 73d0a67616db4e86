"""Formats outcomes for a terminal. The closing summary is laid out for 80 columns."""

import shutil
import textwrap
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from halfcheck.report import effects, gaps, overview, pairs
from halfcheck.report.document import Report
from halfcheck.report.faults import line, percent
from halfcheck.report.outcome import Outcome
from halfcheck.spec.factors import spelled
from halfcheck.words import some

SHOWN = 6  # findings of one case, and layers of one kind
CELLS = {"passed": "ok", "known": "known", "failed": "FAIL"}
MAX_WIDTH = 120  # characters
LABEL = 6  # columns in front of a table, for the precision


def terminal_width() -> int:
    return min(shutil.get_terminal_size((100, 24)).columns, MAX_WIDTH)


def wrap(text: str, width: int, head: str = "") -> list[str]:
    """Break a text into lines that follow `head`. Names stay whole, so that they can be copied."""
    return textwrap.wrap(
        line(" ".join(text.split()), 2000),
        width,
        initial_indent=line(head),
        subsequent_indent=" " * (len(head) or 2),
        break_long_words=False,
        break_on_hyphens=False,
    )


def failure(outcome: Outcome) -> str:
    findings = [finding["text"] for finding in outcome["findings"] if not finding["known"]]
    lines = [outcome["reason"]] if outcome["reason"] else []
    lines += findings[:SHOWN]
    if len(findings) > SHOWN:
        lines.append(f"and {len(findings) - SHOWN} more findings")
    firsts = {", ".join(dict.fromkeys(each["known"])): each["text"] for each in reversed(outcome["findings"])}
    lines += [f"{text} (known issue {names})" for names, text in sorted(firsts.items()) if names]
    # The first line also stands in pytest's short summary, so it is the finding.
    case = f"{outcome['id']}: {outcome['about']}"
    lines += [*outcome["notes"][:SHOWN], case, f"reproduce: {outcome['command']}"]
    for fault in outcome.get("shrunk", ()):
        if not fault["known"] and fault["command"] != outcome["command"]:
            lines.append(f"shrunk to {spelled(fault['factors'])}: {fault['command']}")
    return "\n".join(lines)


class TerminalSummary:
    """The closing summary of a report, for a terminal of some width."""

    def __init__(self, report: Report, width: int, verbose: bool) -> None:
        self._report, self._width, self._verbose = report, width, verbose

    def lines(self) -> Iterator[str]:
        report = self._report
        table = overview.table(report)
        rows = [row for row in table["rows"] if row["checks"]]
        if rows:
            yield from self._checks(table["columns"], rows)
        yield from self._sensitivities([row for row in rows if "gradient" in row["checks"]])
        if report["environment"]["workload"]:
            yield from self._workload()
        yield from self.listed("Lost to rounding", overview.lost_to_rounding(report))
        yield from self.listed("Pairs of features", pairs.shares(report))
        yield from self.listed("Not tested", gaps.of(report))
        for effect in effects.of(report):
            yield from ("", f"Affected by known issue {line(effect['id'])}", *self.wrap(effect["description"], "  "))
            for label, text in effect["facts"].items():
                yield from self.wrap(text, f"  {label + ':':12}")
        for name in effects.looking_fixed(report):
            yield from ("", *self.wrap(f"known issue {name} looks fixed here: the cases that should show it passed"))
        for sentence, command in pairs.faults(report):
            yield from ("", *self.wrap(sentence, "Fails with "), f"  {command}")

    def wrap(self, text: str, head: str = "") -> list[str]:
        return wrap(text, self._width, head)

    def listed(self, title: str, items: list[str]) -> Iterator[str]:
        if items:
            yield from ("", f"{title}:")
        for item in items:
            yield from self.wrap(item, "- ")

    def _checks(self, columns: list[str], rows: list[dict[str, Any]]) -> Iterator[str]:
        """Yield the table of checks. Cells are centred, so that a long one can reach under a neighbouring heading."""
        yield " " * LABEL + " ".join(columns)
        starts = list(accumulate((len(name) + 1 for name in columns), initial=LABEL))
        for heading, row in _by_strategy(rows):
            text = row["precision"]
            for start, check in zip(starts, columns, strict=False):
                cell = CELLS.get(row["checks"].get(check, ""), "-")
                text = text.ljust(start + (len(check) - len(cell) + 1) // 2) + cell
            yield from (*heading, text)

    def _sensitivities(self, rows: list[dict[str, Any]]) -> Iterator[str]:
        if rows:
            yield ""
            yield "Sensitivity: the smallest wrong gradient factor that the bluntest case shows"
            yield f"{'':{LABEL}}all tensors  the worst tensor alone"
        for heading, row in _by_strategy(rows):
            unmeasured = "-" if row["checks"]["gradient"] == "passed" else "no gradient was right to measure it on"
            worst = row.get("worst_tensor")
            alone = f"{percent(worst['sensitivity'])}, {worst['name']} in {worst['scenario']}" if worst else unmeasured
            if row["not_judged"]:
                alone += f"; {len(row['not_judged'])} more not judged"
            yield from (*heading, *self.wrap(alone, f"{row['precision']:{LABEL}}{percent(row['sensitivity']):13}"))

    def _workload(self) -> Iterator[str]:
        cases = self._report["cases"]
        for case in cases:
            if details := list(_details(case)):
                yield from ("", case["id"], *(each for detail in details for each in self.wrap(detail, "- ")))
        if measured := [case for case in cases if case["layers"]]:
            yield from self._layers(max(measured, key=lambda case: case["scenario"] == "model_plain"))

    def _layers(self, case: Outcome) -> Iterator[str]:
        found = case["layers"]
        tightest = sorted(found, key=lambda layer: layer["headroom_bits"] or float("inf"))[:SHOWN]
        emptiest = sorted(found, key=lambda layer: -max(layer["weight_flushed"] or 0, layer["output_flushed"] or 0))
        shown = found if self._verbose else [layer for layer in found if layer in (*tightest, *emptiest[:SHOWN])]
        rest = "" if len(shown) == len(found) else f": the {len(shown)} most exposed of {len(found)}; -v shows all"
        yield from ("", *self.wrap(f"fp16 range of each layer's gradients in {case['id']}{rest}"))
        yield from ("flushed to zero   headroom to", "weights  outputs  overflow     layer")
        for layer in shown:
            bits = "-" if layer["headroom_bits"] is None else f"{layer['headroom_bits']:.1f} bits"
            head = f"{percent(layer['weight_flushed']):9}{percent(layer['output_flushed']):9}{bits:13}"
            yield from self.wrap(layer["name"] or "(the model itself)", head)


def _by_strategy(rows: list[dict[str, Any]]) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """Yield each row, and with the first of each strategy a line that names it."""
    previous = None
    for row in rows:
        heading = [] if row["strategy"] == previous else [row["strategy"]]
        yield heading, row
        previous = row["strategy"]


def _details(case: Outcome) -> Iterator[str]:
    """Yield the figures and notes of a case on the user's own model."""
    if case["sensitivity"] is not None:
        yield f"would show a gradient factor off by {percent(case['sensitivity'])}"
    if worst := case.get("worst_tensor"):
        yield f"{percent(worst['sensitivity'])} on its worst tensor, {worst['name']}"
    if case["not_judged"]:
        yield f"not judged, as noise swallows their gradient: {some(case['not_judged'], 6)}"
    yield from case["notes"][:SHOWN]
