"""How outcomes read in a terminal."""

from collections import defaultdict
from collections.abc import Iterator

from halfcheck.judge.verdict import CHECKS
from halfcheck.session.outcome import Outcome

SHOWN = 6  # findings of one case, and names in one list
CELLS = {"passed": "ok", "known": "known", "failed": "FAIL"}


def failure(outcome: Outcome) -> str:
    lines = [f"{outcome['id']}: {outcome['about']}", *filter(None, [outcome["reason"]])]
    findings = sorted(outcome["findings"], key=lambda finding: bool(finding["known"]))
    for finding in findings[:SHOWN]:
        lines.append(finding["text"] + "".join(f" (known issue {name})" for name in finding["known"]))
    if len(findings) > SHOWN:
        lines.append(f"and {len(findings) - SHOWN} more findings")
    # The first line also stands in pytest's short summary, so it is the finding.
    return "\n".join([*lines[1:], *outcome["notes"][:SHOWN], lines[0], f"reproduce: {outcome['command']}"])


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{100 * share:.2g}%" if share < 1 else f"{share:.0%}"


def some(names: list[str]) -> str:
    return ", ".join(names[:SHOWN]) + (f" and {len(names) - SHOWN} more" if len(names) > SHOWN else "")


def table(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


class Tally:
    """One row for each strategy and precision. Its size does not grow with the number of cases."""

    def __init__(self) -> None:
        self._cells: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        self._sensitivity: dict[tuple[str, str], float] = {}
        self._worst: dict[tuple[str, str], tuple[float, str, str]] = {}
        self._not_judged: dict[tuple[str, str], set[str]] = defaultdict(set)

    def add(self, outcome: Outcome) -> None:
        key = outcome["strategy"], outcome["precision"]
        cells = self._cells[key]
        failed_outside = {"run": "failed"} if outcome["status"] == "failed" and outcome["reason"] else {}
        for check, result in (outcome["checks"] | failed_outside).items():
            cells[check] = max(cells.get(check, result), result, key=list(CELLS).index)
        if outcome["sensitivity"] is not None:
            self._sensitivity[key] = max(self._sensitivity.get(key, 0), outcome["sensitivity"])
        self._not_judged[key].update(outcome["not_judged"])
        if worst := outcome.get("worst_tensor"):
            found = worst["sensitivity"], worst["name"], outcome["scenario"]
            self._worst[key] = max(self._worst.get(key, found), found)

    def lines(self) -> Iterator[str]:
        rows = [["strategy", "", *CHECKS, "sensitivity"]]
        for key, cells in sorted(self._cells.items()):
            sensitivity = percent(self._sensitivity.get(key))
            rows.append([*key, *(CELLS.get(cells.get(check, ""), "-") for check in CHECKS), sensitivity])
        yield from table(rows)
        yield "sensitivity: the smallest wrong gradient factor that the bluntest case would have shown"
        rows = [["strategy", "", "sensitivity on the worst tensor alone"]]
        for key, (share, name, scenario) in sorted(self._worst.items()):
            rest = f"; {len(self._not_judged[key])} more not judged" if self._not_judged[key] else ""
            rows.append([*key, f"{percent(share)}, {name} in {scenario}{rest}"])
        yield from ("", *table(rows)) if self._worst else ()


def details(outcome: Outcome) -> Iterator[str]:
    """Yield the figures and notes of a case on the user's own model."""
    if outcome["sensitivity"] is not None:
        worst = outcome.get("worst_tensor")
        alone = f", and by {percent(worst['sensitivity'])} on its worst tensor, {worst['name']}" if worst else ""
        yield f"{outcome['id']}: would show a gradient factor off by {percent(outcome['sensitivity'])}{alone}"
    if outcome["not_judged"]:
        yield f"{outcome['id']}: not judged, as noise swallows their gradient: {some(outcome['not_judged'])}"
    yield from (f"{outcome['id']}: {note}" for note in outcome["notes"][:SHOWN])


def layers(outcome: Outcome, everything: bool) -> Iterator[str]:
    found = outcome["layers"]
    tightest = sorted(found, key=lambda layer: layer["headroom_bits"] or float("inf"))[:SHOWN]
    emptiest = sorted(found, key=lambda layer: -max(layer["weight_flushed"] or 0, layer["output_flushed"] or 0))[:SHOWN]
    shown = found if everything else [layer for layer in found if layer in tightest or layer in emptiest]
    rest = "" if len(shown) == len(found) else f": the {len(shown)} most exposed of {len(found)}; -v shows all"
    yield f"fp16 range of each layer's gradients in {outcome['id']}{rest}"
    rows = [["layer", "flushed to zero: weights", "outputs", "headroom to overflow"]]
    for layer in shown:
        bits = "-" if layer["headroom_bits"] is None else f"{layer['headroom_bits']:.1f} bits"
        rows.append([layer["name"], percent(layer["weight_flushed"]), percent(layer["output_flushed"]), bits])
    yield from table(rows)
