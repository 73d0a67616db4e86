"""Says what a factor between two runs is, if it equals a count that they have."""

import math
from collections.abc import Iterator

from halfcheck.diff.pair import StepPair
from halfcheck.diff.runs import RunStep

CLOSE = 0.02  # a factor that is further from a count is not taken for it, unless rounding is as large


def explain(pair: StepPair, factor: float, what: str) -> tuple[str, str]:
    """Return the cause and the words for `what` being `factor` times as large in the second run as in the first."""
    larger = pair.two if abs(factor) >= 1 else pair.one
    times = factor if larger == pair.two else 1 / factor
    words = f"{what} of {larger.label} is {times:.4g} times that of {pair.other(larger).label}"
    tolerance = max(CLOSE, min(pair.sensitivity, 4 * CLOSE)) if pair.can_tell else CLOSE
    matches = [
        (cause, name, mistake)
        for count, cause, name, mistake in _counts(larger, pair.other(larger))
        if count > 1 and math.isclose(times, count, rel_tol=tolerance)
    ]
    if not matches:
        return "factor", words
    causes = list(dict.fromkeys(cause for cause, _, _ in matches[:2]))
    if set(causes) != {"ranks", "micro_batches"}:
        matches = matches[:1]
    names, mistakes = (" and ".join(match[1] for match in matches[:2]), ", or ".join(match[2] for match in matches[:2]))
    cause = "ranks_or_micro_batches" if len(matches) > 1 else causes[0]
    return cause, f"{words}, which is {names}. It looks as if {mistakes}"


def _counts(larger: RunStep, smaller: RunStep) -> Iterator[tuple[float, str, str, str]]:
    """Yield each count that could make one run's gradient larger, with its cause, its name and the mistake."""
    for side, mistake in ((larger, "summed over them in place of averaged"), (smaller, "divided by that twice")):
        for count, cause, name in _dealings(side):
            if count != {each: own for own, each, _ in _dealings(larger if side == smaller else smaller)}[cause]:
                yield count, cause, f"the number of {name} in {side.label}", f"{side.label} {mistake}"
    for (count, cause, name), (other, _, _) in zip(_dealings(larger), _dealings(smaller), strict=True):
        yield count / other, cause, f"the ratio of their numbers of {name}", "both runs summed over them"
        yield other / count, cause, f"the ratio of their numbers of {name}", "both runs divided by that twice"
        if count == other:
            yield count, cause, f"the number of {name}", f"one run summed over the {name}, or the other divided twice"
    step = larger.step
    for name, count in (("targets", step.targets[0]), ("rows", step.rows.count if step.rows else 0)):
        for own in (count, count / max(len(step.passes), 1)):
            yield own, "sum_of_rows", f"a number of {name}", f"{larger.label} took their sum in place of their mean"


def _dealings(side: RunStep) -> list[tuple[int, str, str]]:
    ranks, passes = side.step.ranks, side.micro_batches
    return [
        (ranks, "ranks", "ranks"),
        (passes, "micro_batches", "micro-batches"),
        (ranks * passes, "ranks_and_micro_batches", "ranks times micro-batches"),
    ]
