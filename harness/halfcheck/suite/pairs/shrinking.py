"""Finds the fewest values that a fault needs, and judges the rest of its combination without them."""

from collections.abc import Callable, Iterable, Iterator

from halfcheck.issues.matching import Issue
from halfcheck.report.outcome import Outcome, Shrunk
from halfcheck.spec.factors import Combination, simpler, with_simpler

Run = Callable[[Combination], Outcome | None]  # None for a combination that is not allowed
Trouble = frozenset[str]  # the known issues that could hide another fault, or only `UNKNOWN`; empty if all was judged
UNKNOWN = ""
MOST_RESTS = 16  # for one combination, since each further fault in it can double their number


class Shrinker:
    """Runs the combinations of one strategy in one precision, and keeps their outcomes."""

    def __init__(self, issues: Iterable[Issue]) -> None:
        """`issues` are those that can apply to some combination of this strategy."""
        self._by_factors = [issue for issue in issues if issue.factors]
        self._outcomes: dict[Combination, Outcome | None] = {}
        self._smallest = [frozenset(issue.factors) for issue in self._by_factors]  # these are tried first
        self._repeats: dict[Combination, bool] = {}

    def look_behind(self, combination: Combination, outcome: Outcome, run: Run) -> Outcome:
        """Return a combination's outcome with its faults shrunk, and with what ran behind them.

        Leaving out each value of a fault in turn keeps every other pair, and shows a second fault if there is one.
        """
        self._outcomes[combination] = outcome
        waiting, judged, faults = [combination], [], {}
        for turn, each in enumerate(waiting):
            if turn > MOST_RESTS or (found := self._outcome(each, run)) is None or found["status"] == "skipped":
                continue
            if not (trouble := self._trouble(found)):
                judged.append(each)
                continue
            smallest = self._shrunk(each, trouble, run)
            faults[smallest] = self._outcomes[smallest] or found
            if UNKNOWN in trouble and smallest not in self._repeats:
                # Shrinking a race ends wherever the smaller runs happen to pass.
                self._repeats[smallest] = UNKNOWN in self._trouble(run(smallest))
            rests = [each - {name} for name in sorted(each) if with_simpler([name]) & smallest]
            waiting += [rest for rest in rests if rest not in waiting]
        whole = _together(outcome, judged, faults.values())
        whole["shrunk"] = [self._stored(faults[smallest]) for smallest in sorted(faults, key=sorted)]
        return whole

    def _stored(self, outcome: Outcome) -> Shrunk:
        failed = outcome["status"] == "failed"
        texts = [each["text"] for each in outcome["findings"] if not (failed and each["known"])]
        near = {issue.id for issue in self._by_factors if issue.has_its_factors_in(outcome["factors"])}
        return {
            "factors": outcome["factors"],
            "known": [] if failed else sorted(outcome["known"]),
            "near": sorted(near) if failed else [],
            "repeats": self._repeats.get(frozenset(outcome["factors"]), True),
            "text": outcome["reason"] or texts[0],
            "command": outcome["command"] or "",
        }

    def _outcome(self, combination: Combination, run: Run) -> Outcome | None:
        if combination not in self._outcomes:
            self._outcomes[combination] = run(combination)
        return self._outcomes[combination]

    def _trouble(self, outcome: Outcome | None) -> Trouble:
        if outcome is None:
            return frozenset()
        if outcome["status"] == "failed":
            return frozenset([UNKNOWN])
        by_factors = {issue.id for issue in self._by_factors if issue.has_its_factors_in(outcome["factors"])}
        return frozenset(name for name in outcome["known"] if outcome["cut_short"] or name in by_factors)

    def _shrunk(self, combination: Combination, trouble: Trouble, run: Run) -> Combination:
        def has_it(other: Combination) -> bool:
            return bool(self._trouble(self._outcome(other, run)) & trouble)

        held = with_simpler(combination)
        combination = next((each for each in self._smallest if each <= held and has_it(each)), combination)
        while (smaller := next(filter(has_it, _smaller(combination)), None)) is not None:
            combination = smaller
        self._smallest.insert(0, combination)
        return combination


def _smaller(combination: Combination) -> Iterator[Combination]:
    """Yield a combination without all of its values, without a half, without one, and with one made simpler."""
    names = sorted(combination)
    half = len(names) // 2
    if half:
        yield from (frozenset(), frozenset(names[:half]), frozenset(names[half:]))
    for name in names:
        yield combination - {name}
    for name in names:
        if other := simpler(name):
            yield combination - {name} | {other}


def _together(outcome: Outcome, judged: list[Combination], faults: Iterable[Outcome]) -> Outcome:
    """Return a combination's own outcome, which also fails if a fault lay behind a known issue."""
    whole = outcome.copy()
    whole["judged"] = [sorted(each) for each in judged]
    behind = [each for each in faults if each["status"] == "failed"]
    if behind and outcome["status"] != "failed":
        whole["status"], whole["reason"] = "failed", behind[0]["reason"]
        whole["findings"] = [*outcome["findings"], *(each for each in behind[0]["findings"] if not each["known"])]
        failed = {check: result for check, result in behind[0]["checks"].items() if result == "failed"}
        whole["checks"] = outcome["checks"] | failed
    return whole
