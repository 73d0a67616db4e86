"""Groups cases by what went wrong in them, so that one fault in 300 cases reads as one."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from halfcheck.report.outcome import Outcome

LONGEST = 400  # characters in a line


@dataclass(frozen=True)
class Fault:
    """One finding, or the reason for a failure that no check found."""

    case: str
    check: str
    signature: tuple[str, ...]
    text: str
    known: dict[str, str] = field(default_factory=dict)

    @property
    def kind(self) -> tuple[str, ...]:
        """A key that all occurrences of one fault share. Crashes have one signature, so their words count too."""
        words = "".join(letter for letter in self.text if not letter.isdigit()) if self.check == "run" else ""
        return (self.check, words, *self.signature)


def of(case: Outcome) -> list[Fault]:
    found = []
    if case["status"] == "failed" and (case["reason"] or not case["findings"]):
        found.append(Fault(case["id"], "run", (), short_reason(case["reason"] or "failed, with no reason given")))
    for each in case["findings"]:
        known = {name: case["known"].get(name, "") for name in each["known"]}
        text = line(each["text"].partition("\n")[0])
        found.append(Fault(case["id"], each["check"], tuple(each["signature"]), text, known))
    return found


def grouped(faults: Iterable[Fault]) -> list[list[Fault]]:
    """Group the faults by kind, with one for each case. Unknown faults lead, then those with the fewest causes."""
    groups: dict[tuple[str, ...], dict[str, Fault]] = {}
    for fault in faults:
        groups.setdefault((*fault.kind, *fault.known), {}).setdefault(fault.case, fault)
    found = [list(group.values()) for group in groups.values()]
    return sorted(found, key=lambda group: (bool(group[0].known), len(group[0].signature), -len(group)))


def short_reason(reason: str) -> str:
    """Return a reason's first line or, if it is one of pytest's tracebacks, the line with the exception."""
    lines = reason.strip().splitlines() or [""]
    return line(next((each[1:].strip() for each in lines if each.startswith("E  ")), lines[0]))


def line(text: str, longest: int = LONGEST) -> str:
    """Return the text cut short, with no character that would move a terminal's cursor or fail to encode."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[: longest + 1])
    return shown if len(shown) <= longest else f"{shown[: longest - 3]}..."


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    if share < 0.99:
        return f"{100 * share:.2g}%"
    if share < 1:
        return f"{100 * share:.3g}%"
    return f"{share:.0%}"
