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
        """Equal for two sightings of one fault. Crashes all share a signature, so their words count too."""
        words = "".join(letter for letter in self.text if not letter.isdigit()) if self.check == "run" else ""
        return (self.check, words, *self.signature)


def of(case: Outcome) -> list[Fault]:
    found = []
    if case["status"] == "failed" and (case["reason"] or not case["findings"]):
        found.append(Fault(case["id"], "run", (), gist(case["reason"] or "failed, with no reason given")))
    for each in case["findings"]:
        known = {name: case["known"].get(name, "") for name in each["known"]}
        text = line(each["text"].partition("\n")[0])
        found.append(Fault(case["id"], each["check"], tuple(each["signature"]), text, known))
    return found


def grouped(faults: Iterable[Fault]) -> list[list[Fault]]:
    """A group has one sighting for each case. Unknown faults lead, then those with the fewest causes."""
    groups: dict[tuple[str, ...], dict[str, Fault]] = {}
    for fault in faults:
        groups.setdefault((*fault.kind, *fault.known), {}).setdefault(fault.case, fault)
    found = [list(group.values()) for group in groups.values()]
    return sorted(found, key=lambda group: (bool(group[0].known), len(group[0].signature), -len(group)))


def gist(reason: str) -> str:
    """A reason can be one of pytest's tracebacks, which mark the exception with an E."""
    lines = reason.strip().splitlines() or [""]
    return line(next((each[1:].strip() for each in lines if each.startswith("E  ")), lines[0]))


def line(text: str, longest: int = LONGEST) -> str:
    """Return the text cut short, with no character that would move a terminal's cursor or fail to encode."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[: longest + 1])
    return shown if len(shown) <= longest else f"{shown[: longest - 3]}..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{100 * share:.2g}%" if share < 0.99 else f"{100 * share:.3g}%" if share < 1 else f"{share:.0%}"
