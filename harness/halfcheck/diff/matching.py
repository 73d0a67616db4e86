"""Finds the weights that two runs share, although wrappers and variables put other prefixes on their names."""

from collections import defaultdict
from dataclasses import replace

from halfcheck.diff.runs import ReportedRun

Shapes = dict[str, list[int]]


def match(ones: Shapes, twos: Shapes) -> dict[str, str]:
    """Return the first run's name for each weight of the second that it has too.

    Weights of one shape match if their names end alike, and longer endings come first. Where several have the same
    ending and nothing else to tell them apart, they match in their order.
    """
    found: dict[str, str] = {}
    longest = max((name.count(".") + 1 for name in ones), default=0)
    for parts in range(longest, -1, -1):
        taken = set(found.values())
        candidates = _by_ending({name: shape for name, shape in ones.items() if name not in taken}, parts)
        left = {name: shape for name, shape in twos.items() if name not in found}
        for ending, names in _by_ending(left, parts).items():
            if len(candidates[ending]) == len(names):
                found |= dict(zip(names, candidates[ending], strict=True))
    return found


def renamed(run: ReportedRun, names: dict[str, str]) -> ReportedRun:
    """Return a run whose weights have these new names. Any other weight gets one that no match can have."""
    old = run.fingerprint
    names = {name: names.get(name, f"{name} of {run.label}") for name in old.shapes}
    fingerprint = replace(
        old,
        shapes={names[name]: shape for name, shape in old.shapes.items()},
        frozen={names[name]: mark for name, mark in old.frozen.items()},
        steps=[replace(step, weights={names[name]: x for name, x in step.weights.items()}) for step in old.steps],
    )
    return replace(run, fingerprint=fingerprint)


def _by_ending(shapes: Shapes, parts: int) -> dict[tuple[object, ...], list[str]]:
    groups: dict[tuple[object, ...], list[str]] = defaultdict(list)
    for name, shape in shapes.items():
        ending = name.split(".")[-parts:] if parts else []
        groups[(tuple(shape), *ending)].append(name)
    return groups
