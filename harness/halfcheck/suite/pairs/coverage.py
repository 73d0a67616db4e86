"""Counts which of a plan's pairs a run has judged, and why it has not judged the others."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import combinations

from halfcheck.report.outcome import Outcome
from halfcheck.report.pairs import NOT_RUN, Coverage
from halfcheck.spec.factors import spelled
from halfcheck.suite.declaration import Declaration
from halfcheck.suite.pairs.combining import PairPlan
from halfcheck.suite.pairs.covering import Pair


def of_run(declarations: Mapping[str, Declaration], outcomes: list[Outcome]) -> Iterator[Coverage]:
    for name, declaration in declarations.items():
        for precision, plan in declaration.plans.items():
            own = [each for each in outcomes if (each["strategy"], each["precision"]) == (name, precision)]
            left = _not_judged(plan, [each for each in own if "factors" in each])
            yield {
                "strategy": name,
                "precision": precision,
                "pairs": len(plan.space.smallest),
                "judged": len(plan.space.smallest) - sum(map(len, left.values())),
                "not_judged": left,
                "refused": plan.refused,
            }


def _not_judged(plan: PairPlan, outcomes: Iterable[Outcome]) -> dict[str, list[str]]:
    space = plan.space
    judged: set[Pair] = set()
    reasons: dict[Pair, str] = {}
    for outcome in outcomes:
        for combination in outcome.get("judged", ()):
            judged |= space.pairs_in(combination)
        for fault in outcome.get("shrunk", ()):  # a fault is a verdict on the values that it needs
            judged.update(combinations(sorted(fault["factors"]), 2))
        reasons |= dict.fromkeys(space.pairs_in(outcome["factors"]), _obstacle(outcome))
    left = defaultdict(list)
    for pair in space.smallest:
        if pair not in judged:
            left[reasons.get(pair, NOT_RUN)].append(spelled(pair))
    return dict(sorted(left.items()))


def _obstacle(outcome: Outcome) -> str:
    if outcome["status"] == "failed":
        return "behind a failure"
    if outcome["status"] == "skipped":
        return "whose cases were skipped"
    return f"behind {', '.join(sorted({name for fault in outcome['shrunk'] for name in fault['known']}))}"
